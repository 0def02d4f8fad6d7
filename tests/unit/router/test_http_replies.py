"""Engines' HTTP replies, in whatever pieces they arrive and however they are damaged."""

import asyncio
import itertools
import json

import pytest
from hack.fuzz import http_reply as target
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_router.errors import EngineFailure

DONE = b"data: [DONE]\n\n"
TEXTS = st.lists(st.sampled_from(["a", "é", "\n\n", "\r\n", "data: [DONE]", '"finish_reason":"abort"'])).map("".join)
SIZES = st.lists(st.integers(1, 200), min_size=1, max_size=5)
quick = settings(max_examples=100, derandomize=True, deadline=None)


def cut(data, sizes):
    places = [0, *itertools.takewhile(len(data).__gt__, itertools.accumulate(itertools.cycle(sizes))), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(places)]


def chunked(body, sizes, content_type):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % content_type
    return head + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*cut(body, sizes), b""])


def response(text):
    return json.dumps({"choices": [{"delta": {"content": text}}]}, separators=(",", ":")).encode()


def events(texts):
    return b": ping\n\n".join(b"data: %b\n\n" % response(text) for text in texts) + DONE


@quick
@given(st.lists(TEXTS, min_size=1, max_size=5), st.booleans(), st.none() | SIZES, SIZES)
def test_a_reply_is_relayed_whole_however_it_is_cut(texts, is_stream, chunks, reads):
    body, kind = (events(texts), target.EVENTS) if is_stream else (response(texts[0]), target.JSON)
    sent = chunked(body, chunks, kind) if chunks else target.reply(body, kind)
    assert asyncio.run(target.relayed(cut(sent, reads))) == body


@quick
@given(st.lists(TEXTS, min_size=1, max_size=5), st.booleans(), st.integers(0, 2000), SIZES)
def test_a_reply_that_stops_early_is_a_failure(texts, is_stream, place, reads):
    sent = target.reply(events(texts), target.EVENTS) if is_stream else target.reply(response(texts[0]))
    with pytest.raises(EngineFailure, match="connection_lost"):
        asyncio.run(target.relayed(cut(sent[: place % len(sent)], reads)))


@quick
@given(st.sampled_from(target.SEEDS), st.integers(0, 500), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_reply_is_a_response_a_refusal_or_a_failure(seed, place, size, damage):
    place %= len(seed)
    target.run(seed[:place] + damage + seed[place + size :])


@pytest.mark.parametrize(
    "pieces",
    [
        *(pytest.param([target.reply(b"{}", status=status)], id=str(status)) for status in (201, 302, 999)),
        pytest.param([b"HTTP/1.1 000 X\r\ncontent-length: 0\r\n\r\n"], id="000"),
        pytest.param([b"HTTP/1.1 200 OK\r\nendless: ", *[b"a" * (1 << 18)] * 5], id="an endless header"),
    ],
)
async def test_a_head_that_no_engine_sends_is_a_failure_and_nothing_for_the_client(pieces):
    with pytest.raises(EngineFailure, match="bad_answer"):
        await target.relayed(pieces)
