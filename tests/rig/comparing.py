"""Whether two servers' whole answers are the same, apart from ids, times and the last digits of floats."""

import json
import re

import pytest

_OF_THE_MOMENT = frozenset({"id", "item_id", "call_id", "created", "created_at", "completed_at", "system_fingerprint"})
_NULL_OR_ABSENT = frozenset({"kv_transfer_params", "ec_transfer_params"})


def _comparable(value, approximately):
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if each is not None or key not in _NULL_OR_ABSENT}
        return {key: "" if key in _OF_THE_MOMENT else _comparable(each, approximately) for key, each in kept.items()}
    if isinstance(value, list):
        return [_comparable(each, approximately) for each in value]
    return pytest.approx(value, abs=1e-3) if approximately and isinstance(value, float) else value


def events_of(response):
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)$", response.text)]


def _content(response):
    """A server that falls behind joins a stream's tokens, so of a stream only its text and its end are compared."""
    if response.headers.get_content_type() != "text/event-stream":
        return response.json()
    events = events_of(response)
    deltas = [choice.get("delta") or choice for event in events for choice in event.get("choices", [])]
    texts = [delta.get("content") or delta.get("text") or "" for delta in deltas]
    texts += [call["function"].get("arguments") or "" for delta in deltas for call in delta.get("tool_calls") or []]
    texts += [event["delta"] for event in events if isinstance(event.get("delta"), str)]
    last = {key: value for key, value in events[-1].items() if key != "sequence_number"}
    return {"text": "".join(texts), "last": last, "done": response.text.endswith("data: [DONE]\n\n")}


def assert_same_response(ours, theirs):
    kinds = [(response.status, response.headers.get_content_type()) for response in (ours, theirs)]
    assert kinds[0] == kinds[1], f"{ours.text[:500]} is not {theirs.text[:500]}"
    assert _comparable(_content(ours), False) == _comparable(_content(theirs), True)
