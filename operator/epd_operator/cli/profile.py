"""`epd profile` chooses an engine's pods, and runs the profiler's other half in them with kubectl."""

import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from epd_connector.contracts.labels import ENGINE_CONTAINER, PROTOCOL, ROLE_LABEL, ROLES
from epd_connector.pod import profiler
from epd_operator.cli import traces
from epd_operator.cli.inputs import Context, Name, Namespace
from epd_operator.cli.output import BAD_CALL, BAD_RESOURCE, fail, file_name, say
from epd_operator.kube.objects import is_ready, is_terminating, name_of, protocol_of, sleep_level_of
from epd_operator.plan.pod_layout import TRACES_FOLDER
from epd_operator.plan.ports import HTTP_PORT
from epd_operator.render import Object
from epd_operator.render.names import follower_role
from epd_operator.render.workload_kinds import GROUP_INDEX_LABEL

_TIMEOUT_MARGIN = profiler.STARTING + profiler.STOPPING + profiler.SENDING
_EXIT_TIMEOUT = 10


Pool = StrEnum("Pool", ROLES)  # type: ignore[misc]


class NoPod(Exception):
    """This is raised, with the reason, when no pod of the pool can be profiled."""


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
    from epd_operator.cli.lookup import check_names, look_up, pods_of

    check_names(name, namespace)
    if not shutil.which("kubectl"):
        fail(BAD_CALL, "epd profile needs kubectl on PATH")
    cluster, pods = look_up(name, namespace, context, pods_of)
    try:
        chosen = choose(cluster, pods, pool.value, pod)
    except NoPod as error:
        fail(BAD_RESOURCE, str(error))
    kubectl = [
        "kubectl",
        f"--namespace={cluster['metadata']['namespace']}",
        *([f"--context={context}"] if context else []),
    ]
    for path in record(kubectl, chosen, seconds, output / f"{chosen[0]}-{datetime.now():%Y%m%d-%H%M%S}"):
        say(file_name(str(path)), err=False)


def choose(cluster: Object, pods: Sequence[Object], pool: str, wanted: str | None) -> list[str]:
    """Return the name of the pod that has the engine's HTTP server, and then those of its followers."""
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    if pool not in spec:
        raise NoPod(f"{name} has no {pool} pool")
    if not spec.get("engine", {}).get("profiler", {}).get("enabled"):
        raise NoPod(f"{name} needs spec.engine.profiler.enabled, which restarts its pods")
    pods = sorted((pod for pod in pods if not is_terminating(pod)), key=name_of)
    members = [pod for pod in pods if _label(pod, ROLE_LABEL) == pool and wanted in (None, name_of(pod))]
    if wanted and not members:
        raise NoPod(f"the {pool} pool of {name} has no pod {wanted}")
    if not (ready := list(filter(is_ready, members))):
        raise NoPod(f"{wanted} is not ready" if wanted else f"the {pool} pool of {name} has no ready pod")
    if not (ready := [pod for pod in ready if protocol_of(pod) == PROTOCOL]):
        raise NoPod(f"{wanted or f'the {pool} pool of {name}'} is of another release; use the epd of that release")
    leader = next((pod for pod in ready if not sleep_level_of(pod)), None)
    if leader is None:
        raise NoPod(f"{wanted or f'the {pool} pool of {name}'} is asleep; set spec.state to Running")
    group = follower_role(pool), _label(leader, GROUP_INDEX_LABEL)
    followers = [pod for pod in pods if (_label(pod, ROLE_LABEL), _label(pod, GROUP_INDEX_LABEL)) == group]
    return [name_of(pod) for pod in (leader, *followers)]


def _label(pod: Object, label: str) -> object:
    return pod["metadata"].get("labels", {}).get(label)


def record(kubectl: list[str], pods: list[str], seconds: int, folder: Path) -> list[Path]:
    """Profile the pods, and return the files saved in `folder`, which stays only if the profile is whole."""
    name, leader, saved = f"{profiler.NAME_START}{secrets.token_hex(4)}", pods[0], []
    program = ["python3", "-m", profiler.__name__, TRACES_FOLDER, name]
    with ExitStack() as undoing:
        try:
            folder.mkdir(parents=True)
            undoing.callback(shutil.rmtree, folder)
            for pod in pods:
                argv = [*kubectl, "exec", "--stdin", f"--container={ENGINE_CONTAINER}", pod, "--", *program]
                argv += [str(HTTP_PORT), str(seconds)] if pod == leader else []
                saved += _run(argv, folder, seconds, lambda: say(f"note: recording {leader} for {seconds} s"))
            if traces.are_empty(saved):
                raise traces.Refused("it ran no operator; send it requests meanwhile, and an encoder new media")
        except traces.Refused as refusal:
            fail(BAD_RESOURCE, f"no trace from {leader}: {refusal}")
        except OSError as error:
            fail(BAD_CALL, f"cannot write {error.filename or folder}: {error.strerror}")
        undoing.pop_all()
    return saved


def _run(argv: list[str], folder: Path, seconds: int, on_start: Callable[[], None]) -> list[Path]:
    """Run kubectl, and save what it sends. If this process ends, so does kubectl's input, which stops the profiler."""
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as kubectl,
    ):
        assert kubectl.stdin and kubectl.stdout
        deadline = threading.Timer(seconds + _TIMEOUT_MARGIN, kubectl.kill)
        deadline.start()
        try:
            return traces.save(kubectl.stdout, folder, on_start)
        except traces.CutShort:
            _end(kubectl)
            errors.seek(0)
            cause = " ".join(errors.read().decode(errors="replace").split())[-500:]
            fail(BAD_CALL, f"kubectl exec ended before the trace did: {cause or 'the connection was lost'}")
        finally:
            deadline.cancel()
            _end(kubectl)


def _end(kubectl: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (kubectl.stdin, kubectl.stdout)):
        pipe.close()
    try:
        kubectl.wait(_EXIT_TIMEOUT)
    except subprocess.TimeoutExpired:
        kubectl.kill()
