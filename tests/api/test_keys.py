import base64
import json

import pytest

from epd_connector.contracts.keys import ClusterKey
from rig.wait import until

pytestmark = pytest.mark.full

MINE = {"security": {"cacheKeySecretRef": {"name": "mine", "key": "k"}}}
OLD, NEW = "the first key, in secret", "the second key, in secret"


def set_key(namespace, key):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": {"k": key}}
    namespace.kubectl("apply", "-f", "-", stdin=json.dumps(secret))


def keyring(namespace):
    data = (namespace.get("secret/qwen-keyring") or {}).get("data", {})
    return {name: base64.b64decode(key).decode() for name, key in data.items()}


def key_of(namespace, role):
    (container,) = namespace.get(f"deploy/qwen-{role}")["spec"]["template"]["spec"]["containers"]
    (source,) = (each["valueFrom"]["secretKeyRef"] for each in container["env"] if each["name"] == "EPD_CACHE_KEY")
    assert source["name"] == "qwen-keyring"
    return keyring(namespace)[source["key"]]


def test_a_changed_key_reaches_the_routers_first_and_each_pod_keeps_its_own_meanwhile(namespace, controller):
    set_key(namespace, OLD)
    namespace.serving(prefill={}, **MINE)
    assert "Secret/qwen-cache-key" not in namespace.children()

    set_key(namespace, NEW)
    until(lambda: namespace.revisions()["router"] == 2, "the new key to be noticed")
    assert [key_of(namespace, role) for role in ("router", "prefill", "decode")] == [NEW, OLD, OLD]
    namespace.kubectl("delete", "secret/qwen-keyring")
    until(lambda: sorted(keyring(namespace).values()) == [OLD, NEW], "the keyring to be restored")

    for role in "router", "prefill", "decode":
        until(lambda role=role: namespace.revisions()[role] == 2, f"the turn of {role}")
        namespace.start(role)
    until(lambda: keyring(namespace) == {ClusterKey(NEW).id(): NEW}, "the old key to be dropped")
    shown = namespace.kubectl("get", "epd,deployments,pods,events", "-o", "json").stdout + controller.log.read_text()
    assert not [key for key in (OLD, NEW) if key in shown or base64.b64encode(key.encode()).decode() in shown]


def test_a_lost_key_is_replaced_and_rolled_out(namespace):
    namespace.applied()
    old = key_of(namespace, "decode")
    namespace.kubectl("delete", "secret/qwen-cache-key")

    until(lambda: namespace.revisions() == {"decode": 2, "router": 2}, "both Deployments to roll")
    new = base64.b64decode(namespace.get("secret/qwen-cache-key")["data"]["key"]).decode()
    assert key_of(namespace, "decode") == new != old


def test_no_pod_starts_with_a_key_that_it_could_not_use(namespace):
    namespace.apply(**MINE)
    assert "mine does not exist" in namespace.condition("Ready", reason="KeyUnusable")["message"]

    set_key(namespace, "hunter2")
    namespace.apply(**MINE, decode={"replicas": 1})
    message = namespace.condition("Degraded", reason="KeyUnusable")["message"]
    assert "at least 16 characters" in message
    assert "hunter2" not in message
    assert not namespace.children()
