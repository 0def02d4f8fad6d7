"""What an engine pod does with this package before it serves: install, key, identity, middleware."""

import os
import subprocess
import sys

import pytest

from epd_connector.contracts.keys import ClusterKey
from epd_connector.pod.install import install
from epd_connector.vllm_adapter.api_server.middleware import RequireClusterKey
from epd_connector.vllm_adapter.engine import digest_model_files

SECRET = "the key of the cluster under test"


def test_the_installed_copy_stands_alone(tmp_path):
    install(tmp_path)
    script = "import epd_connector.transport.link_pool as module; print(module.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": str(tmp_path)}, text=True)
    assert found.startswith(str(tmp_path))


@pytest.mark.parametrize("secret", ["", "short", " " * 40])
def test_a_weak_key_is_refused(secret):
    with pytest.raises(ValueError, match="EPD_CACHE_KEY must hold"):
        ClusterKey(secret)


def test_a_trailing_newline_is_not_part_of_the_key():
    assert ClusterKey(SECRET + "\n").engine_token() == ClusterKey(SECRET).engine_token()


def test_local_weights_are_known_by_content_and_not_by_place_or_time(tmp_path):
    for name, fill in (("one", b"a"), ("copy", b"a"), ("tuned", b"b")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"header" * 400_000 + fill * 400_000)
    os.utime(tmp_path / "copy/model.safetensors", (0, 0))
    (tmp_path / "copy/README.md").write_text("notes")
    one, copy, tuned = (digest_model_files(tmp_path / name) for name in ("one", "copy", "tuned"))
    assert one == copy != tuned


@pytest.mark.parametrize(
    ("path", "token", "status"),
    [
        ("/health", None, 200),
        ("/metrics", None, 200),
        ("/invocations", None, 401),
        ("/v1/models", "wrong", 401),
        ("/v1/models", ClusterKey(SECRET).engine_token(), 200),
    ],
)
async def test_only_health_and_metrics_are_open(monkeypatch, path, token, status):
    async def engine(scope, receive, send):
        await send({"status": 200})

    async def send(message):
        sent.append(message)

    monkeypatch.setenv("EPD_CACHE_KEY", SECRET)
    sent, headers = [], [(b"authorization", f"Bearer {token}".encode())] if token else []
    await RequireClusterKey(engine)({"type": "http", "path": path, "headers": headers}, None, send)
    assert sent[0]["status"] == status
