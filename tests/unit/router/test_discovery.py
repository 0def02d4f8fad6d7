import asyncio
import json

import pytest
from aiohttp import web
from kubernetes.aio import client

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.router_config import Config
from epd_router.discovery.api import PodWatch
from epd_router.discovery.reconciler import PodReconciler, follow_file
from epd_router.engine_client.keyring import Keyring
from epd_router.state.endpoints import EndpointRegistry
from rig.wait import eventually


@pytest.fixture
def reconciler():
    return PodReconciler(Config("qwen", frozenset({"decode"})), Keyring(ClusterKey("k" * 16), None), EndpointRegistry())


def names(reconciler):
    return reconciler.endpoints.names()


def pod_list(*pods, version="1"):
    return json.dumps({"metadata": {"resourceVersion": version}, "items": pods}).encode()


def in_background(exits, coroutine):
    task = asyncio.create_task(coroutine)
    exits.push_async_callback(asyncio.wait, [task])
    exits.callback(task.cancel)


def test_only_this_clusters_ready_engines_are_used(reconciler, pod):
    reconciler.replace(
        pod_list(
            pod("good", address="fd00::1"),
            pod("starting", ready=False),
            pod("leaving", deletionTimestamp="2026-01-01T00:00:00Z"),
            pod("router", role="router"),
            pod("foreign", cluster="other"),
            pod("earlier", labels={"epd.dev/cluster": "qwen", "epd.dev/role": "decode"}),
            pod("later", labels={"epd.dev/cluster": "qwen", "epd.dev/role": "decode", "epd.dev/protocol": "99"}),
            {**pod("pending"), "status": {}},
        )
    )
    assert [(engine.name, engine.authority) for engine in reconciler.endpoints.undescribed()] == [
        ("good", "[fd00::1]:8000")
    ]


async def test_a_broken_pods_file_leaves_the_last_pods_in_use(reconciler, pod, tmp_path, exits, caplog):
    path = tmp_path / "pods.json"
    path.write_bytes(pod_list(pod("a")))
    in_background(exits, follow_file(path, reconciler))
    await eventually(lambda: names(reconciler) == ["a"], "the first pod")
    path.write_text("{")
    await eventually(lambda: "Cannot read" in caplog.text, "a warning")
    assert names(reconciler) == ["a"]
    path.write_bytes(pod_list(pod("b")))
    await eventually(lambda: names(reconciler) == ["b"], "the second pod")


class Api:
    """An API server whose every answer the test gives."""

    def __init__(self):
        self._calls = asyncio.Queue()

    async def handle(self, request):
        assert request.path == "/api/v1/namespaces/ns/pods"
        answer = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((request.query, answer))
        return await answer

    async def called(self):
        """The version that a watch starts from, or None for a list."""
        query, self._answer = await asyncio.wait_for(self._calls.get(), 30)
        assert query["labelSelector"] == "epd.dev/cluster=qwen"
        return query["resourceVersion"] if query.get("watch", "").lower() == "true" else None

    def respond(self, body, status=200):
        self._answer.set_result(web.Response(body=body, status=status))

    def send(self, *events):
        self.respond("".join(json.dumps({"type": kind, "object": what}) + "\n" for kind, what in events).encode())


@pytest.fixture
def watch(serve, exits, reconciler, pod):
    async def watch():
        api = Api()
        configuration = client.Configuration(host=f"http://{await serve(api.handle)}")
        configuration.proxy, configuration.client_session_kwargs = None, {"trust_env": False}
        connection = await exits.enter_async_context(client.ApiClient(configuration))
        in_background(exits, PodWatch(connection, "ns", "qwen", reconciler).run())
        assert await api.called() is None
        assert not reconciler.endpoints.is_listed
        api.respond(pod_list(pod("a"), pod("b"), version="5"))
        assert await api.called() == "5"
        return api

    return watch


async def test_a_watch_applies_changes_and_resumes_where_it_ended(watch, reconciler, pod):
    api = await watch()
    api.send(
        ("ADDED", pod("c", resourceVersion="6")),
        ("MODIFIED", pod("a", ready=False, resourceVersion="7")),
        ("DELETED", pod("b", resourceVersion="8")),
        ("BOOKMARK", {"metadata": {"resourceVersion": "9"}, "spec": {"containers": None}}),
    )
    assert await api.called() == "9"
    assert names(reconciler) == ["c"]


async def test_an_expired_watch_is_followed_by_a_new_list(watch, reconciler, pod, caplog):
    api = await watch()
    api.send(("ERROR", {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}))
    assert await api.called() is None
    assert "Cannot follow" not in caplog.text
    api.respond(pod_list(pod("c"), version="20"))
    assert await api.called() == "20"
    assert names(reconciler) == ["c"]


async def test_the_last_pods_stay_in_use_while_the_api_is_away(watch, reconciler):
    api = await watch()
    api.respond(b"unavailable", 503)
    assert await api.called() is None
    api.respond(b"not JSON")
    assert await api.called() is None
    assert names(reconciler) == ["a", "b"]


@pytest.mark.parametrize("line", [b"not JSON", b"{}", b'{"type": "ADDED", "object": {"metadata": 1}}'])
async def test_a_malformed_event_is_followed_by_a_new_list(watch, reconciler, line):
    api = await watch()
    api.respond(line + b"\n")
    assert await api.called() is None
    assert names(reconciler) == ["a", "b"]


async def test_a_watch_that_goes_silent_is_replaced(watch, monkeypatch):
    monkeypatch.setattr("epd_router.discovery.api.SILENCE_SECONDS", 0.2)
    api = await watch()
    assert await api.called() is None
