"""These tests show a real router as its clients and Prometheus see it."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from compatibility.pins import KEY, assert_pinned
from epd_operator.render import render
from epd_operator.validation.validate import validate_stored
from epd_router.errors import ApiError
from rig.fake_engines import serving

PASSED_ON = {"traceparent": "00-1-2-01", "tracestate": "a=b", "X-Session-ID": "s", "X-Vllm-Priority": "1"}
OF_HTTP = {"content-length", "content-type", "date", "server"}


@pytest.fixture(scope="module")
def stack(left_behind, tmp_path_factory):
    children = render(validate_stored(left_behind["EPDCluster/qwen"]).cluster, "runtime:1")
    with serving(children, KEY, tmp_path_factory.mktemp("router")) as stack:
        yield stack


def ask_with_broken(stack, *roles):
    stack.broken = set(roles)
    try:
        return stack.ask(" ".join(roles).encode())
    finally:
        stack.broken = set()


def test_the_router_has_its_routes_headers_and_errors(stack):
    answers = {
        "an answer": stack.ask(b"headers"),
        "a wrong key": stack.request("GET", "/v1/models", key="wrong"),
        "an unknown route": stack.request("GET", "/sleep"),
        "a wrong method": stack.request("GET", "/tokenize"),
        "a bad request": stack.request("POST", "/v1/chat/completions", ["no object"]),
    }
    facts = [
        f"route {route}" for route in stack.routes if not route.startswith(("HEAD", "*")) and " /epd/" not in route
    ]
    for case, answer in answers.items():
        facts += [f"{case}: status {answer.status}"]
        facts += [f"{case}: header {name}" for name in map(str.lower, answer.headers) if name not in OF_HTTP]
        for name, value in json.loads(answer.body).get("error", {}).items():
            facts += [f"{case}: error.{name}" + (f" {value}" if name in ("type", "code") else "")]
    assert_pinned("router", facts)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (413, "ContentTooLargeError"),
        (422, "UnprocessableEntityError"),
        (429, "TooManyRequestsError"),
        (502, "BadGatewayError"),
        (503, "ServiceUnavailableError"),
        (504, "GatewayTimeoutError"),
    ],
)
def test_the_other_errors_have_their_types(status, kind):
    assert json.loads(ApiError.of(status, "why").body)["error"]["type"] == kind


def test_a_response_says_who_did_the_work(stack):
    first, again = stack.ask(b"twice"), stack.ask(b"twice")
    whole = stack.ask(b"whole", n=2)
    text = stack.request("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": "hello"}]})
    assert [each.headers["x-epd-route"] for each in (first, again, whole, text, ask_with_broken(stack, "encoder"))] == [
        "encode=remote,prefill=remote",
        "encode=cached,prefill=remote",
        "encode=local,prefill=local",
        "encode=none,prefill=remote",
        "encode=fallback,prefill=remote",
    ]
    assert re.sub(r"dur=[\d.]+", "dur=MS", first.headers["Server-Timing"]) == (
        'encode;dur=MS, prefill;dur=MS, decode;dur=MS, embeddings;dur=MS;desc="64 bytes", kv;dur=MS;desc="64 bytes"'
    )


def test_a_clients_headers_reach_the_engines(stack):
    given = PASSED_ON | {"X-Request-Id": "mine"}
    assert stack.ask(b"passed on", given).headers["X-Request-Id"] == "mine"
    assert [{name: headers[name] for name in given} for _, headers, _ in stack.calls] == [given] * 3


def test_the_router_has_its_metrics(stack):
    ask_with_broken(stack, "encoder")
    facts = []
    for family in text_string_to_metric_families(stack.request("GET", "/metrics").body.decode()):
        if family.name.startswith("epd_") and not family.name.endswith("_created"):
            name = f"{family.name}_total" if family.type == "counter" else family.name
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            facts += [" ".join([name, family.type, *sorted(labels)])]
            facts += [f"{name} le={each.labels['le']}" for each in family.samples if "le" in each.labels]
            if family.name in ("epd_router_hits", "epd_router_pool_in_flight", "epd_router_stage_seconds"):
                facts += [f"{name} {key}={each.labels[key]}" for each in family.samples for key in labels]
    assert_pinned("router-metrics", facts)


def test_an_image_has_the_id_by_which_its_embedding_is_found_on_disks(stack):
    stack.ask(b"a picture", cache_salt="tenant", mm_processor_kwargs={"b": 1, "a": 2}, media_io_kwargs={"image": {}})
    ids = [body["messages"][0]["content"][0]["uuid"] for _, _, body in stack.calls]
    assert ids == ["9dede5397348b17e55a074de6c33bf667542100612d5ede87b507287ecc484d2"] * 3
