"""Finds the pods, and runs the profiler's other half in them with kubectl."""

import json
import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_connector.pod import profiler
from epd_connector.pod.profiler import traces
from epd_operator.cli.lookup import check_names, look_up
from epd_operator.cli.profile import saving
from epd_operator.cli.profile.choice import NoPod, choose
from epd_operator.cli.terminal import BAD_CALL, BAD_RESOURCE, fail, say
from epd_operator.kube.api import Api
from epd_operator.plan.pod_layout import TRACES_FOLDER
from epd_operator.plan.ports import HTTP_PORT
from epd_operator.render import Object

_PATIENCE = profiler.STARTING + profiler.STOPPING + profiler.SENDING
_LEAVING = 10


def take(
    name: str, pool: str, seconds: int, *, namespace: str | None, context: str | None, pod: str | None, output: Path
) -> list[Path]:
    """The files, in a new folder under `output`."""
    check_names(name, namespace)
    if not shutil.which("kubectl"):
        fail(BAD_CALL, "epd profile needs kubectl on PATH")
    cluster, pods = look_up(name, namespace, context, _pods)
    namespace = cluster["metadata"]["namespace"]
    try:
        chosen = choose(cluster, pods, pool, pod)
    except NoPod as error:
        fail(BAD_RESOURCE, str(error))
    kubectl = ["kubectl", f"--namespace={namespace}", *([f"--context={context}"] if context else [])]
    return record(kubectl, chosen, seconds, output / f"{chosen[0]}-{datetime.now():%Y%m%d-%H%M%S}")


def record(kubectl: list[str], pods: list[str], seconds: int, folder: Path) -> list[Path]:
    """`folder` is made here, and stays only if the profile is whole."""
    name, leader, saved = f"{traces.NAME_START}{secrets.token_hex(4)}", pods[0], []
    program = ["python3", "-m", profiler.__name__, TRACES_FOLDER, name]
    with ExitStack() as undoing:
        try:
            folder.mkdir(parents=True)
            undoing.callback(shutil.rmtree, folder)
            for pod in pods:
                argv = [*kubectl, "exec", "--stdin", "--container=vllm", pod, "--", *program]
                argv += [str(HTTP_PORT), str(seconds)] if pod == leader else []
                saved += _run(argv, folder, seconds, lambda: say(f"note: recording {leader} for {seconds} s"))
            if saving.are_empty(saved):
                raise saving.Refused("it ran no operator; send it requests meanwhile, and an encoder new media")
        except saving.Refused as refusal:
            fail(BAD_RESOURCE, f"no trace from {leader}: {refusal}")
        except OSError as error:
            fail(BAD_CALL, f"cannot write {error.filename or folder}: {error.strerror}")
        undoing.pop_all()
    return saved


async def _pods(api: Api, cluster: Object) -> list[Object]:
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    pods: list[Object] = json.loads(await api.list("Pod", namespace, labelSelector=f"{CLUSTER_LABEL}={name}"))["items"]
    return pods


def _run(argv: list[str], folder: Path, seconds: int, on_start: Callable[[], None]) -> list[Path]:
    """However this process ends, kubectl's input ends with it, and that tells the pod to stop the profiler."""
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as kubectl,
    ):
        assert kubectl.stdin and kubectl.stdout
        deadline = threading.Timer(seconds + _PATIENCE, kubectl.kill)
        deadline.start()
        try:
            return saving.save(kubectl.stdout, folder, on_start)
        except saving.CutShort:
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
        kubectl.wait(_LEAVING)
    except subprocess.TimeoutExpired:
        kubectl.kill()
