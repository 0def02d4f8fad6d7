"""`epd profile`: its choice of pod, and its two halves around a server that stands in for vLLM's routes."""

import gzip
import io
import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.labels import PROTOCOL, PROTOCOL_LABEL
from epd_connector.contracts.routes import ASLEEP_ANNOTATION
from epd_connector.pod import profiler
from epd_operator.cli import profile
from epd_operator.cli.profile import NoPod, choose
from epd_operator.plan.pod_layout import TRACES_FOLDER
from rig.kubectl_exec import kubectl_for
from rig.wait import until

KEY = "the key of the cluster under test"
CLUSTER = {"metadata": {"name": "qwen"}, "spec": {"decode": {}, "engine": {"profiler": {"enabled": True}}}}
TRACE = gzip.compress(b'{"traceEvents": [{"cat": "cpu_op"}]}')
START, STOP = "/start_profile", "/stop_profile"


def pod(name, role="decode", ready="True", group=None, **metadata):
    labels = {"epd.dev/role": role, PROTOCOL_LABEL: str(PROTOCOL)}
    labels |= {"leaderworkerset.sigs.k8s.io/group-index": group} if group else {}
    status = {"conditions": [{"type": "Ready", "status": ready}]}
    return {"metadata": {"name": name, "labels": labels, **metadata}, "status": status}


UNFIT = [pod("a", ready="False"), pod("b", annotations={ASLEEP_ANNOTATION: "1"}), pod("c", deletionTimestamp="now")]


def test_a_pod_of_another_release_is_refused_by_name():
    old = pod("a", labels={"epd.dev/role": "decode"})
    assert choose(CLUSTER, [old, pod("b")], "decode", None) == ["b"]
    with pytest.raises(NoPod, match="a is of another release"):
        choose(CLUSTER, [old, pod("b")], "decode", "a")


def test_the_first_pod_that_serves_is_chosen_with_its_own_followers():
    assert choose(CLUSTER, [pod("e"), pod("d"), *UNFIT, pod("0", "router")], "decode", None) == ["d"]
    groups = [
        pod(f"d-{n}{end}", role, group=n) for n in "01" for end, role in (("", "decode"), ("-1", "decode-follower"))
    ]
    assert choose(CLUSTER, groups, "decode", "d-1") == ["d-1", "d-1-1"]


@pytest.mark.parametrize(
    ("cluster", "pods", "pool", "wanted", "words"),
    [
        (CLUSTER | {"spec": {"decode": {}}}, [pod("a")], "decode", None, "needs spec.engine.profiler.enabled"),
        (CLUSTER, [pod("a")], "encoder", None, "has no encoder pool"),
        (CLUSTER, UNFIT[::2], "decode", None, "has no ready pod"),
        (CLUSTER, UNFIT, "decode", None, "decode pool of qwen is asleep"),
        (CLUSTER, UNFIT, "decode", "a", "a is not ready"),
        (CLUSTER, [pod("r", "router")], "decode", "r", "has no pod r"),
    ],
)
def test_without_a_pod_to_profile_the_error_says_why(cluster, pods, pool, wanted, words):
    with pytest.raises(NoPod, match=words):
        choose(cluster, pods, pool, wanted)


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = engine.status if self.headers["Authorization"] == f"Bearer {ClusterKey(KEY).engine_token()}" else 401
        engine.prefix = body.get("profile_prefix", engine.prefix)
        for rank, folder in enumerate(engine.folders.values()) if self.path == STOP else ():
            (folder / f"{engine.prefix}_rank{rank}.1.pt.trace.json.gz").write_bytes(TRACE)
        engine.calls.append(self.path)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        return


@pytest.fixture
def engine(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        server.calls, server.status, server.prefix = [], 200, None
        server.folders = {name: tmp_path / name for name in ("leader", "follower")}
        for folder in server.folders.values():
            folder.mkdir()
        server.kubectl = kubectl_for({name: (folder, "127.0.0.1") for name, folder in server.folders.items()}, KEY)
        monkeypatch.setattr(profile, "HTTP_PORT", server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def recording(engine):
    """The pod's half, in the middle of a long profile."""
    program = ["python3", "-m", "epd_connector.pod.profiler", TRACES_FOLDER, "epd-long", str(engine.server_port), "100"]
    argv = [*engine.kubectl, "leader", "--", *program]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert b"Started" in process.stdout.readline()
        yield process
        process.kill()


def left_in(folder):
    return {path.name for path in folder.iterdir()} - {"lock"}


def refusal(kubectl, folder, capsys):
    with pytest.raises(typer.Exit) as ended:
        profile.record(kubectl, ["leader"], 1, folder)
    return ended.value.exit_code, capsys.readouterr().err


def test_the_leaders_and_the_followers_traces_are_saved_and_leave_the_pods(engine, tmp_path):
    saved = profile.record(engine.kubectl, ["leader", "follower"], 1, tmp_path / "out")
    assert (engine.calls, [path.read_bytes() for path in saved]) == ([START, STOP], [TRACE] * 2)
    assert sorted((tmp_path / "out").iterdir()) == saved
    assert not any(map(left_in, engine.folders.values()))


@pytest.mark.parametrize("end", ["connection", signal.SIGTERM, signal.SIGHUP])
def test_the_profiler_is_stopped_when_its_caller_goes(engine, recording, end):
    if end == "connection":
        recording.stdout.close()
        recording.stdin.close()
    else:
        recording.send_signal(end)
    assert recording.wait(30)
    assert (engine.calls, left_in(engine.folders["leader"])) == ([START, STOP], set())


def test_a_second_profile_is_refused_until_the_first_is_killed_and_then_stops_it(engine, recording, tmp_path, capsys):
    status, errors = refusal(engine.kubectl, tmp_path / "out", capsys)
    assert (status, engine.calls, "already running" in errors) == (1, [START], True)

    recording.kill()
    until(lambda: recording.poll(), "the first to end")
    assert len(profile.record(engine.kubectl, ["leader"], 1, tmp_path / "out")) == 1
    assert (engine.calls, left_in(engine.folders["leader"])) == ([START, STOP] * 2, set())


@pytest.mark.parametrize(("status", "words"), [(409, "already running"), (404, "spec.engine.profiler.enabled")])
def test_a_profiler_that_vllm_would_not_start_is_not_stopped(engine, tmp_path, capsys, status, words):
    engine.status = status
    assert words in refusal(engine.kubectl, tmp_path / "out", capsys)[1]
    assert (engine.calls, left_in(engine.folders["leader"]), (tmp_path / "out").exists()) == ([START], set(), False)


def test_a_folder_that_exists_is_left_as_it_is(engine, tmp_path, capsys):
    status, errors = refusal(engine.kubectl, tmp_path, capsys)
    assert (status, engine.calls, left_in(tmp_path)) == (2, [], {"leader", "follower"})
    assert "File exists" in errors


def test_kubectls_own_error_is_passed_on(tmp_path, capsys):
    status, errors = refusal(["sh", "-c", "echo pods/exec is forbidden >&2; exit 1"], tmp_path / "out", capsys)
    assert (status, "pods/exec is forbidden" in errors, left_in(tmp_path)) == (2, True, set())


@pytest.mark.parametrize(
    ("path", "size", "error"),
    [
        ("../beside", 3, profile.Refused),
        ("{}/beside", 3, profile.Refused),
        ("mine", 3, FileExistsError),
        ("short", 999, profile.CutShort),
    ],
)
def test_a_file_is_saved_only_whole_inside_the_folder_and_under_a_new_name(tmp_path, path, size, error):
    (folder := tmp_path / "out").mkdir()
    (folder / "mine").write_text("kept")
    profiler.tell(stream := io.BytesIO(), profiler.File(path.format(tmp_path), size))
    stream.write(b"new")
    profiler.tell(stream, profiler.Done())
    stream.seek(0)
    with pytest.raises(error):
        profile.save(stream, folder, print)
    assert (left_in(tmp_path), (folder / "mine").read_text()) == ({"out"}, "kept")
