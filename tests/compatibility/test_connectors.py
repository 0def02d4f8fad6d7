"""What a user names in vLLM's flags, as far as that needs no vLLM. The rest is in tests/connector."""

import pytest

import epd_connector
from compatibility.pins import KEY, assert_pinned, described, fields_in, old_key
from epd_connector.contracts import settings
from epd_connector.contracts.versions import is_supported

SETTINGS = {
    "EPDEncoderConnector": settings.EncoderCacheSettings,
    "EPDKVConnector": settings.KVCacheSettings,
    "EPDOffloadingConnector": settings.KVOffloadSettings,
}


def test_the_classes_have_their_settings():
    facts = list(epd_connector._PUBLIC)
    for name, model in SETTINGS.items():
        for path, field, required in fields_in(model.model_json_schema()):
            own = field | {"default": None} if "properties" in field else field  # each of its fields has its own
            facts += [f"{name} {fact}" for fact in described(path, own, required)]
    assert_pinned("connectors", facts)


@pytest.mark.parametrize("version", ["0.35.0", "0.35.1rc1", "0.35.0+cpu"])
def test_a_vllm_that_was_supported_still_is(version):
    assert is_supported(version)


@pytest.mark.parametrize(
    ("path", "has_token", "status"),
    [("/health", False, 200), ("/metrics", False, 200), ("/v1/models", False, 401), ("/v1/models", True, 200)],
)
async def test_the_middleware_takes_the_token_of_every_release(monkeypatch, path, has_token, status):
    async def engine(scope, receive, send):
        await send({"status": 200})

    async def send(message):
        sent.append(message)

    sent = []
    monkeypatch.setenv("EPD_CACHE_KEY", KEY)
    headers = [(b"authorization", f"Bearer {old_key('engine token')}".encode())] if has_token else []
    request = {"type": "http", "path": path, "headers": headers}
    await epd_connector.RequireClusterKey(engine)(request, None, send)
    assert sent[0]["status"] == status
