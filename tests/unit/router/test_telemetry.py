"""The times that clients see: in histograms, in the share within the targets, and in spans."""

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from epd_router.settings import Settings

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def three_tokens(stack):
    stack.decode.stream(stack.ROLE, *map(stack.token, "abc"), stack.token("", "stop"), stack.DONE)


async def test_histograms_have_the_tenant_and_the_path_and_token_times_only_of_streams(stack):
    three_tokens(stack)
    await stack.ask(stack.image(), stream=True)
    await stack.ask()

    async def counts(stages):
        names = "time_to_first_token", "time_per_output_token", "queue_time", "request_duration"
        labels = {"tenant": "default", "path": "/v1/chat/completions", "stages": stages}
        return [await stack.metric(f"epd_router_{name}_seconds_count", **labels) for name in names]

    assert (await counts("E/P/D"), await counts("P/D")) == ([1, 1, 1, 1], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("slo", "attainment"),
    [({}, (0, 0)), ({"ttft": 600, "tpot": 600}, (1, 2)), ({"ttft": 1e-9}, (0, 2)), ({"tpot": 1e-12}, (0, 2))],
)
async def test_a_failure_misses_the_targets_and_a_clients_own_error_does_not_count(start, slo, attainment):
    stack = await start("decode", slo=slo)
    three_tokens(stack)
    stack.decode.refuse(400)
    stack.decode.refuse(500)
    assert [(await stack.ask(stream=True)).status for _ in range(3)] == [200, 400, 500]
    stack.remove("decode")
    assert (await stack.request("GET", "/v1/models")).status == 503
    assert tuple((await stack.verification()).json["attainment"].values()) == attainment
    assert await stack.metric("epd_router_slo_requests_total", met="false") == attainment[1] - attainment[0]


async def test_spans_of_the_stages_reach_a_collector_under_the_clients_trace(start, serve, monkeypatch):
    exported = []

    async def collect(request):
        exported.extend(ExportTraceServiceRequest.FromString(await request.read()).resource_spans)
        return web.Response()

    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{await serve(collect)}", "NO_PROXY": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    stack = await start(variables=variables)
    body = stack.chat({"type": "text", "text": "a secret"}, stack.image(), stream=True)
    await stack.request("POST", "/v1/chat/completions", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    await stack.stop()
    spans = {span.name: span for each in exported for scope in each.scope_spans for span in scope.spans}
    request = spans.pop("POST /v1/chat/completions")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert list(spans) == ["encode", "prefill", "decode", "stream"]
    assert {span.parent_span_id for span in spans.values()} == {request.span_id}
    assert stack.decode.headers[0]["traceparent"].startswith(f"00-{TRACE}-{request.span_id.hex()}-")
    assert "qwen-router" in str(exported) and "a secret" not in str(exported)


async def test_an_exporter_that_the_router_lacks_is_named(stack):
    with pytest.raises(ValueError, match="OTEL_TRACES_EXPORTER must be otlp or none, not 'zipkin'"):
        Settings.from_environment(stack.environment | {"OTEL_TRACES_EXPORTER": "zipkin"})
