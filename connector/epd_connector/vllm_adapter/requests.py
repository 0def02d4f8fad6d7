"""What the connectors read from vLLM's requests, and add to their answers."""

from collections.abc import Sequence
from typing import Any

import msgspec
from vllm.v1.request import Request, RequestStatus

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.handoff import REPORT_KEY, Report
from epd_connector.contracts.metrics import Outcome


def drop_malformed_kv_params(request: Request) -> None:
    """vLLM's scheduler and its own connectors call `.get` on whatever a caller sent."""
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


def ran_to_its_end(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def report_on(outcomes: Sequence[Outcome], failure: Reason | None, complete: bool = False) -> dict[str, Any]:
    """The transfer parameters of a consumer's answer. Its transfers ran side by side."""
    seconds = max((each.seconds for each in outcomes), default=0.0)
    return {REPORT_KEY: msgspec.to_builtins(Report(sum(each.bytes for each in outcomes), seconds, failure, complete))}
