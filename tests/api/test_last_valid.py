"""A running cluster is repaired and scaled whatever keeps its latest spec from being applied."""

import json

import pytest

from epd_connector.contracts.routes import ASLEEP_ANNOTATION
from rig.wait import until

pytestmark = pytest.mark.full

TYPO = {"args": ["--max-num-seqs=8", "--port=1"]}
CLIENTS = [{"podSelector": {"matchLabels": {"team": "ml"}}}]
SCRAPERS = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
CLOSED = {"security": {"networkPolicy": {"clientsFrom": CLIENTS, "metricsFrom": SCRAPERS}}}
OPEN = {"security": {"networkPolicy": {"enabled": False}}}
GUARDS = "service/qwen", "netpol/qwen-router", "netpol/qwen-decode"


def shape(namespace):
    """What the policies admit, and each Deployment's size and pods."""
    found = namespace.list("networkpolicies,deployments,services")
    fields = "ingress", "replicas", "template"
    return {(each["kind"], each["metadata"]["name"]): list(map(each["spec"].get, fields)) for each in found}


def comes_back(namespace, before):
    until(lambda: shape(namespace) == before, "the children to be as they were", 60)


def forget_the_valid_spec(namespace, **status):
    """The first release did not keep it."""
    namespace.patch("epd/qwen", {"status": {"lastValid": None, **status}}, "--subresource=status")


def test_the_last_valid_spec_is_repaired_also_by_a_new_operator(namespace, controller):
    namespace.applied()
    namespace.applied(decode={"replicas": 3}, **CLOSED)  # which restarts no pod, so no record has it
    before = shape(namespace)

    namespace.apply(engine=TYPO, decode={"replicas": 5}, state="Suspended", **OPEN)
    assert "Generation 2, the last valid one" in namespace.condition("Stalled", reason="InvalidSpec")["message"]
    assert "spec.engine.args[1]" in namespace.condition("Valid", status="False")["message"]
    namespace.kubectl("delete", *GUARDS, "secret/qwen-api-key")
    comes_back(namespace, before)

    with controller.stopped():
        namespace.kubectl("delete", *GUARDS, "deploy/qwen-decode", "deploy/qwen-router")
    comes_back(namespace, before)
    assert namespace.get("secret/qwen-api-key")


def test_a_rollout_autoscaling_and_sleep_go_on(namespace):
    engine = {"sleep": {"enabled": True}}
    valid = {"encoder": {"autoscaling": {"minReplicas": 2, "maxReplicas": 3}}, "engine": engine | {"image": "mine:2"}}
    namespace.serving(encoder={}, engine=engine)
    namespace.applied(**valid)
    namespace.apply(encoder={}, engine=TYPO)
    namespace.condition("Valid", status="False")

    namespace.kubectl("scale", "deploy/qwen-encoder", "--replicas=1")
    until(lambda: namespace.get("deploy/qwen-encoder")["spec"]["replicas"] == 2, "the autoscaler's minimum")
    namespace.start("encoder")
    until(lambda: namespace.revisions()["decode"] == 2, "the turn of decode")
    assert "mine:2" in json.dumps(namespace.get("deploy/qwen-decode")["spec"])

    namespace.applied(**valid, state="Sleeping")
    namespace.apply(encoder={}, engine=TYPO)
    namespace.condition("Valid", status="False")
    namespace.kubectl("delete", "pods", "-l", "epd.dev/role=decode")

    def is_marked():
        pods = namespace.list("pods", "epd.dev/role=decode")
        return pods and all(ASLEEP_ANNOTATION in pod["metadata"]["annotations"] for pod in pods)

    until(is_marked, "the next pod to be sent to sleep")


def test_a_spec_that_was_invalid_before_the_upgrade_falls_back_on_what_the_children_show(namespace, controller):
    namespace.applied(decode={"replicas": 1})
    namespace.applied(decode={"replicas": 3}, **CLOSED)
    before = shape(namespace)
    with controller.stopped():
        namespace.apply(engine=TYPO, decode={"replicas": 5}, state="Suspended", **OPEN)
        forget_the_valid_spec(namespace)
        namespace.kubectl("delete", "service/qwen")

    assert "recovered" in namespace.condition("Ready", timeout=60, reason="InvalidSpec")["message"]
    comes_back(namespace, before)
    namespace.kubectl("delete", *GUARDS)
    comes_back(namespace, before)


def test_a_spec_that_only_this_release_refuses_goes_on_running(namespace, controller):
    namespace.applied()
    with controller.stopped():
        namespace.apply(engine={"args": ["--allowed-media-domains=example.com"]}, decode={"replicas": 2})
        accepted = namespace.get("epd/qwen")["status"]["conditions"]
        forget_the_valid_spec(namespace, conditions=[each | {"observedGeneration": 2} for each in accepted])

    assert "spec.engine.args[0]" in namespace.condition("Valid", timeout=60, status="False")["message"]
    assert "Generation 2 was valid" in namespace.condition("Ready", reason="InvalidSpec")["message"]
    before = shape(namespace)
    assert before["Deployment", "qwen-decode"][1] == 2
    namespace.kubectl("delete", *GUARDS)
    comes_back(namespace, before)


def test_a_missing_key_a_refused_template_and_a_missing_crd_stop_no_repair(namespace):
    namespace.serving(decode={"replicas": 2})
    before = shape(namespace)
    refused = {"podTemplate": {"spec": {"dnsConfig": {"nameservers": ["no.such"]}}}}
    for reason, decode, security in (
        ("KeyUnusable", {}, {"cacheKeySecretRef": {"name": "absent", "key": "k"}}),
        ("InvalidSpec", {"parallelism": {"tensor": 2, "nodes": 2}}, {}),
        ("ChildRefused", refused, {}),
    ):
        namespace.apply(decode={"replicas": 2, **decode}, security=security)
        namespace.condition("Ready", reason=reason)
        namespace.kubectl("scale", "deploy/qwen-decode", "--replicas=1")
        namespace.kubectl("delete", *GUARDS)
        comes_back(namespace, before)


def test_a_taken_name_stops_updates_but_no_repair_and_no_pod_comes_back_without_its_policy(namespace):
    namespace.serving()
    before = shape(namespace)
    theirs = {"metadata": {"labels": None, "ownerReferences": None}}
    namespace.patch("netpol/qwen-decode", theirs)
    namespace.apply(router={"limits": {"maxInFlight": 5}})
    namespace.condition("Ready", reason="NameTaken")

    namespace.kubectl("delete", "deploy/qwen-decode", "deploy/qwen-router", "service/qwen")
    comes_back(namespace, {key: kept for key, kept in before.items() if key[1] != "qwen-decode" or key[0] == "Service"})
    namespace.kubectl("delete", "netpol/qwen-decode")
    until(lambda: namespace.pool("decode") and namespace.pool("router")["revision"] == 2, "the pool and the update")
