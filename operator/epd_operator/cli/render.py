"""`epd render` prints the objects that the operator would make for a file's resources."""

from typing import Annotated

import typer

from epd_operator import render as rendering
from epd_operator.cli.inputs import File, load
from epd_operator.cli.output import say
from epd_operator.documents import dump_documents
from epd_operator.plan.pod_layout import API_KEYS_FIELD
from epd_operator.render.key import KEY_FIELD


def render(
    file: File,
    runtime_image: Annotated[
        str | None, typer.Option(help="The image of the router and the connectors, unless the resource names one.")
    ] = None,
) -> None:
    """Print the objects that the operator would make, except the Secrets."""
    clusters = load([file]).clusters
    image = runtime_image or placeholder_image()
    for cluster in clusters:
        names = rendering.Names.of(cluster)
        if not cluster.spec.security.cache_key_secret_ref:
            _suggest_secret("cache key", names.key_secret, KEY_FIELD, names.namespace)
        if cluster.spec.router.generates_api_key:
            _suggest_secret("API key", names.api_key_secret, API_KEYS_FIELD, names.namespace)
        if not runtime_image and not cluster.spec.runtime_image:
            say(f"note: {image} is a placeholder; name your image with --runtime-image or spec.runtimeImage")
    children = [child for cluster in clusters for child in rendering.render(cluster, image)]
    typer.echo(dump_documents(children), nl=False)


def _suggest_secret(what: str, name: str, entry: str, namespace: str | None) -> None:
    place = f" --namespace={namespace}" if namespace else ""
    say(
        f"note: without the operator, make the {what} yourself: "
        f'kubectl create secret generic {name}{place} --from-literal={entry}="$(openssl rand -hex 32)"'
    )


def placeholder_image() -> str:
    """Return a runtime image that no registry can have, so that no node pulls a stranger's. None is published."""
    from importlib.metadata import version

    return f"build-your-own.invalid/epd-operator:{version('epd-operator')}"
