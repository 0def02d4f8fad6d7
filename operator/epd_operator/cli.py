"""The `epd` command. Each subcommand imports what only it needs, so that `validate` starts fast."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from epd_operator.documents import Document, NotObjects, dump_documents, read_documents
from epd_operator.spec import KIND, EPDCluster, review

BAD_RESOURCE, BAD_CALL = 1, 2

app = typer.Typer(
    help="Check, render and run EPDCluster resources.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[str, typer.Argument(metavar="FILE", help="A YAML or JSON file, or - for standard input.")]


@app.command()
def validate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="YAML or JSON files, or - for standard input.")],
) -> None:
    """Report every mistake in the files' EPDClusters. Needs no cluster."""
    _load(files, announce=True)


@app.command()
def render(
    file: File,
    runtime_image: Annotated[
        str | None, typer.Option(help="The image of the router and the connectors, unless the resource names one.")
    ] = None,
) -> None:
    """Print the objects that the operator would make, except the cache key's Secret."""
    from epd_operator import render as rendering

    _, clusters = _load([file])
    image = runtime_image or _default_image()
    for cluster in clusters:
        if not cluster.spec.security.cache_key_secret_ref:
            secret = rendering.Names(cluster.metadata.name, cluster.metadata.namespace).key_secret
            place = f" --namespace={cluster.metadata.namespace}" if cluster.metadata.namespace else ""
            _say(
                f"note: without the operator, make the key yourself: "
                f'kubectl create secret generic {secret}{place} --from-literal=key="$(openssl rand -hex 32)"'
            )
        if not runtime_image and not cluster.spec.runtime_image:
            _say(f"note: no registry has the image {image}; name yours with --runtime-image or spec.runtimeImage")
    sys.stdout.write(dump_documents(child for cluster in clusters for child in rendering.render(cluster, image)))


@app.command()
def run(
    file: File,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on, at 127.0.0.1.")] = 8000,
) -> None:
    """Run the file's EPDCluster as local processes, with the vllm on PATH."""
    import secrets

    from epd_operator import render as rendering

    documents, clusters = _load([file])
    if len(clusters) > 1:
        _fail(BAD_RESOURCE, f"{documents[0].source}: holds {len(clusters)} {KIND}s, and epd run serves one")
    (cluster,) = clusters
    objects = rendering.render(cluster, _default_image())
    if not cluster.spec.security.cache_key_secret_ref:
        names = rendering.Names(cluster.metadata.name, cluster.metadata.namespace)
        objects.append(rendering.key_secret(names, secrets.token_hex(32)))
    objects += [document.body for document in documents if document.body.get("kind") in ("Secret", "ConfigMap")]

    from epd_operator import local

    raise typer.Exit(local.run(objects, port))


def _load(files: Sequence[str], *, announce: bool = False) -> tuple[list[Document], list[EPDCluster]]:
    """Reports on everything in the files, then exits if any of it is wrong."""
    documents: list[Document] = []
    unreadable = False
    for source, content in [_read(file) for file in files]:
        try:
            documents += read_documents(source, content)
        except NotObjects as error:
            _say(f"error: {error}")
            unreadable = True
    reviewed = [_report(document, announce) for document in documents if document.is_cluster]
    clusters = [cluster for cluster in reviewed if cluster]
    if unreadable or len(clusters) < len(reviewed):
        raise typer.Exit(BAD_RESOURCE)
    if not clusters:
        _fail(BAD_RESOURCE, f"no {KIND} in {', '.join(map(_source, files))}")
    return documents, clusters


def _source(file: str) -> str:
    return "<stdin>" if file == "-" else file


def _read(file: str) -> tuple[str, bytes]:
    try:
        return _source(file), sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        _fail(BAD_CALL, f"cannot read {_source(file)}: {error.strerror}")


def _report(document: Document, announce: bool) -> EPDCluster | None:
    result = review(document.body)
    for level, problems in ("error", result.errors), ("warning", result.warnings):
        for problem in problems:
            _say(f"{level}: {document.label}: {problem}")
    if result.cluster and announce:
        typer.echo(f"{document.label}: valid")
    return result.cluster


def _default_image() -> str:
    """The chart's default too."""
    from importlib.metadata import version

    return f"epd-operator:{version('epd-operator')}"


def _say(message: str) -> None:
    typer.echo(message, err=True)


def _fail(status: int, message: str) -> NoReturn:
    _say(f"error: {message}")
    raise typer.Exit(status)


def main() -> None:
    app()
