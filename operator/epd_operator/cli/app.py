"""The `epd` command. Each subcommand imports what only it needs, so that `validate` starts fast."""

import io
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from epd_operator.api.base import LAST_PORT
from epd_operator.api.cluster import KIND, EPDCluster
from epd_operator.cli.columns import columns
from epd_operator.cli.inputs import load, name_of
from epd_operator.cli.terminal import BAD_RESOURCE, fail, say
from epd_operator.documents import dump_documents
from epd_operator.plan.pod_layout import API_KEYS_FIELD
from epd_operator.plan.ports import pod_ports

app = typer.Typer(
    help="Check, render, run and inspect EPDCluster resources.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[str, typer.Argument(metavar="FILE", help="A YAML or JSON file, or - for standard input.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The EPDCluster.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Left out: the context's.")]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig. Left out: the current one.")]


def _version() -> str:
    from importlib.metadata import version

    return version("epd-operator")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"epd {_version()}", err=False)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def validate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="YAML or JSON files, or - for standard input.")],
) -> None:
    """Report every mistake in the files' EPDClusters. Needs no cluster."""
    load(files, announce=True)


@app.command()
def render(
    file: File,
    runtime_image: Annotated[
        str | None, typer.Option(help="The image of the router and the connectors, unless the resource names one.")
    ] = None,
) -> None:
    """Print the objects that the operator would make, except the Secrets."""
    from epd_operator import render as rendering
    from epd_operator.render.key import KEY_FIELD

    clusters = load([file]).clusters
    image = runtime_image or _placeholder_image()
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


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


@app.command()
def ports(
    file: File, output: Annotated[Output, typer.Option("--output", "-o", help="How to print them.")] = Output.TABLE
) -> None:
    """Print the port of every rank in each pool's pods."""
    cluster = _only(load([file]).clusters, file, "epd ports prints the plan of one")
    rows = [
        {"pool": role, "name": planned.name, "port": planned.port, "dpRank": planned.dp_rank, "tpRank": planned.tp_rank}
        for role in cluster.spec.pools
        for planned in pod_ports(cluster.spec, role)
    ]
    if output is Output.JSON:
        typer.echo(json.dumps(rows, indent=2))
        return
    for line in columns(["POOL", "NAME", "PORT", "DP RANK", "TP RANK"], [row.values() for row in rows]):
        typer.echo(line)


@app.command()
def run(
    file: File,
    port: Annotated[int, typer.Option(min=1, max=LAST_PORT, help="The port to serve on, at 127.0.0.1.")] = 8000,
) -> None:
    """Run the file's EPDCluster as local processes, with the vllm on PATH."""
    import secrets

    from epd_operator import render as rendering
    from epd_operator.local.router import on_loopback

    inputs = load([file])
    cluster = on_loopback(_only(inputs.clusters, file, "epd run serves one"))
    objects = rendering.render(cluster, _placeholder_image())
    if not cluster.spec.security.cache_key_secret_ref:
        names = rendering.Names.of(cluster)
        objects.append(rendering.key_secret(names, secrets.token_hex(32)))
    objects += [other for other in inputs.others if other.get("kind") in ("Secret", "ConfigMap")]

    from epd_operator import local

    raise typer.Exit(local.run(objects, port))


@app.command()
def status(name: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Show a running EPDCluster's conditions, pools, pods and latest events."""
    from epd_operator.cli import overview

    for line in overview.show(name, namespace, context):
        say(line, err=False)


class Pool(StrEnum):
    ENCODER = "encoder"
    PREFILL = "prefill"
    DECODE = "decode"


@app.command()
def profile(
    name: Name,
    pool: Annotated[Pool, typer.Option(help="The pool to take a pod from.")],
    seconds: Annotated[int, typer.Option(min=1, max=120, help="How long to record.")] = 5,
    namespace: Namespace = None,
    context: Context = None,
    pod: Annotated[str | None, typer.Option(help="Left out: the pool's first ready pod.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to make the traces' folder.")] = Path(),
) -> None:
    """Record one engine with vLLM's torch profiler, and save its traces here. Needs kubectl."""
    from epd_operator.cli.profile import take

    for path in take(name, pool.value, seconds, namespace=namespace, context=context, pod=pod, output=output):
        say(str(path), err=False)


def _only(clusters: list[EPDCluster], file: str, reason: str) -> EPDCluster:
    if len(clusters) > 1:
        fail(BAD_RESOURCE, f"{name_of(file)}: holds {len(clusters)} {KIND}s, and {reason}")
    return clusters[0]


def _placeholder_image() -> str:
    """None is published. No registry can have this one, so no node pulls a stranger's image in its place."""
    return f"build-your-own.invalid/epd-operator:{_version()}"


def _leave_ascii() -> None:
    """Under an ASCII locale Python cannot put a resource's other letters in a path, an argument or a variable."""
    if sys.getfilesystemencoding() == "ascii":
        # The flag is for this interpreter, which may ignore variables, and the variable is for the pods of `epd run`.
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


def main() -> None:
    _leave_ascii()
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app()
