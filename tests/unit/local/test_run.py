"""The life of pods, with small real processes."""

import json
import os
import re
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from rig.deployments import POD_IP, container, deployment
from rig.run import free_port, is_alive
from rig.wait import until

SERVER = """
import os, socket, sys
host, _, port = os.environ.get("EPD_LISTEN", sys.argv[1]).partition(":")
listener = socket.create_server((host, int(port)))
print("listening")
while True:
    with listener.accept()[0] as client:
        sick = os.path.exists(sys.argv[2] + client.recv(65536).split()[1].decode())
        body = open(os.environ.get("EPD_PODS_FILE", os.devnull), "rb").read()
        client.sendall(b"HTTP/1.0 %d X\\r\\n\\r\\n%s" % (503 if sick else 200, body))
"""
PARENT = """
import os, signal, sys
if not os.fork():
    print(os.getpid(), sys.argv[1], os.environ["TMPDIR"], sep="\\n")
signal.pause()
"""
SCRATCH = {"volumes": [{"name": "data", "emptyDir": {}}]}
MOUNTED = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}


def probe(path, failures=1):
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": 0.05,
        "failureThreshold": failures,
        "timeoutSeconds": 20,
    }


def server(faults="/nowhere", **fields):
    """Answers with the pods file, or with 503 on a path that exists under `faults`."""
    ports = [{"name": "http", "containerPort": 18000}]
    return container(
        SERVER, "$(POD_IP):18000", str(faults), env=[POD_IP], ports=ports, readinessProbe=probe("/ready"), **fields
    )


def ready_engines(url):
    """What the router is told."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        pods = json.load(response)["items"]
    return {
        pod["metadata"]["name"]: pod["status"]["podIP"]
        for pod in pods
        if {"type": "Ready", "status": "True"} in pod["status"]["conditions"]
    }


def test_two_runs_serve_side_by_side_with_an_address_for_each_pod(start):
    objects = deployment(server(), "router", replicas=2), deployment(server(), replicas=2)
    runs = [start(*objects), start(*objects)]
    told = [ready_engines(run.until_serving()) for run in runs]
    assert told[0] == {name: runs[0].starts(name)[0][0] for name in ("decode-0", "decode-1")}
    assert len({address for pods in told for address in pods.values()}) == 4
    assert [address for address, _ in runs[0].starts(r"router-\d")] == ["127.0.0.1"]
    assert runs[0].log("decode-1") == "listening\n"


def test_the_router_is_told_of_failed_probes_and_dead_pods_come_back(start, tmp_path):
    patient = probe("/alive", failures=20)  # a killed process fails it too, and its exit must be noticed first
    run = start(deployment(server(), "router"), deployment(server(tmp_path, livenessProbe=patient)))
    url = run.until_serving()

    (tmp_path / "ready").touch()
    run.until(lambda: not ready_engines(url), "the pod to leave")
    (tmp_path / "ready").unlink()
    run.until(lambda: ready_engines(url), "the pod to return")
    [(address, pid)] = run.starts("decode-0")

    os.kill(pid, signal.SIGKILL)
    run.until(lambda: len(run.starts("decode-0")) == 2 and ready_engines(url) == {"decode-0": address}, "a restart")
    assert "decode-0 was ended by signal 9" in run.output

    run.until(lambda: run.is_ready("decode-0"), "the pod to be ready")
    (tmp_path / "alive").touch()
    run.until(lambda: "decode-0 failed its liveness probe; restarting in 1 s" in run.output, "a longer pause")
    assert not ready_engines(url)


def test_init_containers_finish_in_order_before_the_pod_starts(start):
    append = "import sys; open(sys.argv[1], 'a').write(sys.argv[2])"
    inits = [container(append, "/data/file", word, name=word, **MOUNTED) for word in ("one", "two")]
    main = container("import signal, sys; print(open(sys.argv[1]).read()); signal.pause()", "/data/file", **MOUNTED)
    run = start(deployment(main, initContainers=inits, **SCRATCH))
    assert run.until(lambda: run.log("decode-0"), "output") == "onetwo\n"


def test_a_failed_init_container_ends_the_run(start):
    run = start(deployment(server(), initContainers=[container("raise SystemExit('disk full')", name="copy")]))
    assert run.wait() == 1
    assert run.errors == "epd: decode-0: the init container copy exited with status 1. Its log ends:\n  disk full\n"
    assert not run.starts()


def test_a_pod_that_never_gets_ready_ends_the_run_with_its_log(start):
    broken = server() | {
        "command": ["python3", "-S", "-c", "import os; os.write(2, b'no such model \\xff'); os._exit(3)"]
    }
    run = start(deployment(server(), "encoder"), deployment(broken))
    assert run.wait() == 1
    assert "decode-0 never became ready in 2 starts: it exited with status 3" in run.errors
    assert "no such model" in run.errors
    assert not any(is_alive(pid) for _, pid in run.starts())


def test_a_long_traceback_does_not_hide_the_cause(start):
    frames = '(Server)   File "engine.py", line 1, in start\n(Server)     wait()\n' * 100
    log = f"(Core) MemoryError: no room for the weights\n{frames}(Server) RuntimeError: see above"
    run = start(deployment(server(), initContainers=[container(f"raise SystemExit({log!r})")]))
    assert run.wait() == 1
    assert run.errors.splitlines()[1:] == [
        "  (Core) MemoryError: no room for the weights",
        "  (Server) RuntimeError: see above",
    ]


def test_a_pod_that_outlasts_its_startup_probe_ends_the_run(start, tmp_path):
    (tmp_path / "started").touch()
    run = start(deployment(server(tmp_path, startupProbe=probe("/started", failures=2))))
    assert run.wait() == 1
    assert "did not start within 0.1 s" in run.errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_leaves_no_process_and_no_folder(start, number, tmp_path):
    deep = tmp_path / ("long" * 20)
    deep.mkdir()
    hangups = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    run = start(deployment(container(PARENT, "/data", **MOUNTED), **SCRATCH), TMPDIR=str(deep))
    signal.signal(signal.SIGHUP, hangups)
    run.until(lambda: run.log("decode-0").count("\n") == 3, "the child")
    child, volume, temporary = run.log("decode-0").splitlines()
    with socket.socket(socket.AF_UNIX) as as_vllm_does:
        as_vllm_does.bind(f"{temporary}/{'u' * 36}")

    assert run.stop(number) == (-number if number == signal.SIGKILL else 0)
    until(lambda: not is_alive(child) and not is_alive(run.starts()[0][1]), "the processes to end")
    assert not Path(volume).exists()
    assert not Path(temporary).exists()
    assert not run.errors


def test_a_child_that_ignores_sigterm_does_not_outlive_its_container(start):
    stubborn = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + PARENT
    run = start(deployment(container(stubborn, "")))
    child = run.until(lambda: run.log("decode-0"), "the child").split()[0]
    os.kill(run.starts()[0][1], signal.SIGKILL)
    run.until(lambda: "restarting" in run.output, "the pod to end")
    assert not is_alive(child)
    run.stop(signal.SIGKILL)


def test_a_taken_port_is_refused_before_anything_starts(start):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        run = start(deployment(server()), port=port)
        assert run.wait() == 1
    assert (run.output, run.errors) == ("", f"epd: port {port} of 127.0.0.1 is in use; choose another with --port\n")


def test_the_port_of_a_run_that_is_still_starting_is_taken(start, tmp_path):
    (tmp_path / "ready").touch()
    port = free_port()
    first = start(deployment(server(tmp_path)), port=port)
    first.until(first.starts, "a pod")
    second = start(deployment(server()), port=port)
    assert second.wait() == 1
    assert "choose another with --port" in second.errors


def group(leader, follower, replicas=1):
    first, rest = (deployment(*pod)["spec"]["template"] for pod in ((leader, "decode"), (follower, "decode-follower")))
    spec = {"replicas": replicas, "leaderWorkerTemplate": {"size": 3, "leaderTemplate": first, "workerTemplate": rest}}
    return {"kind": "LeaderWorkerSet", "metadata": {"name": "decode"}, "spec": spec}


def test_a_group_meets_at_its_leader_and_restarts_as_one(start):
    code = "import signal, sys; print(*sys.argv[1:], flush=True); signal.pause()"
    member = container(code, "$(LWS_WORKER_INDEX)", "$(LWS_LEADER_ADDRESS)")
    run = start(group(member, member, replicas=2))
    first, second = ([f"decode-{number}{suffix}" for suffix in ("", "-1", "-2")] for number in "01")
    run.until(lambda: all(map(run.log, first + second)), "every pod to speak")
    assert len({address for address, _ in run.starts()}) == 6
    for pods in first, second:
        leader = run.starts(pods[0])[0][0]
        assert [run.log(pod).split() for pod in pods] == [[index, leader] for index in "012"]

    pids = [run.starts(pod)[0][1] for pod in first]
    os.kill(pids[2], signal.SIGKILL)
    run.until(lambda: all(len(run.starts(pod)) == 2 for pod in first), "the group to restart")
    assert not any(map(is_alive, pids))
    assert [len(run.starts(pod)) for pod in second] == [1, 1, 1]


def test_a_follower_that_cannot_start_ends_the_run_with_its_own_log(start):
    run = start(
        group(
            container(
                "import signal; signal.pause()",
                readinessProbe=probe("/"),
                ports=[{"name": "http", "containerPort": 18000}],
            ),
            container("raise SystemExit('no such device')"),
        )
    )
    assert run.wait() == 1
    assert re.search(r"decode-0-\d never became ready.*no such device", run.errors, re.DOTALL)
