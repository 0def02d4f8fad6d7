"""`epd run` renders a file's resource, and hands the objects to `epd_operator.local`."""

import secrets
from typing import Annotated

import typer

from epd_operator import render as rendering
from epd_operator.api.base import LAST_PORT
from epd_operator.cli.inputs import File, load
from epd_operator.cli.render import placeholder_image


def run(
    file: File,
    port: Annotated[int, typer.Option(min=1, max=LAST_PORT, help="The port to serve on, at 127.0.0.1.")] = 8000,
) -> None:
    """Run the file's EPDCluster as local processes, with the vllm on PATH."""
    from epd_operator import local
    from epd_operator.local.network import on_loopback

    inputs = load([file])
    cluster = on_loopback(inputs.only_cluster(file, "epd run serves one"))
    objects = rendering.render(cluster, placeholder_image())
    if not cluster.spec.security.cache_key_secret_ref:
        names = rendering.Names.of(cluster)
        objects.append(rendering.key_secret(names, secrets.token_hex(32)))
    objects += [other for other in inputs.others if other.get("kind") in ("Secret", "ConfigMap")]
    raise typer.Exit(local.run(objects, port))
