"""The lazy reading of a request's JSON, against a plain parser."""

import json

import pytest
from hack.fuzz import request_json as target
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_router.api.request_json import LongStrings
from epd_router.errors import ApiError

PIECES = [*'a"\\:,é/\n [{\x01', 'a":"', "\\u", "a" * 12, "A=" * 9, "🙂", "🙂" * 5, "\\" * 5]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
VALUES = st.recursive(
    TEXTS.map(lambda text: {"url": f"{text}........"}) | TEXTS | st.integers() | st.lists(st.integers(), min_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS | st.just("url"), inner, max_size=4),
    max_leaves=8,
)
SLICES = st.integers(16, 47)


@st.composite
def bodies(draw):
    text = json.dumps(
        {"field": draw(VALUES)}, indent=draw(st.sampled_from([None, 1])), ensure_ascii=draw(st.booleans())
    )
    return text.replace("/", draw(st.sampled_from(["/", "\\/", "\\u002F"]))).encode()


def test_setting_long_strings_aside_changes_neither_a_body_nor_what_ids_cover():
    set_aside = []

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(bodies(), SLICES)
    def check(body, slice_size):
        set_aside.append(target.check(body, slice_size))

    check()
    assert sum(set_aside) > 30


@settings(max_examples=150, derandomize=True, deadline=None)
@given(bodies(), st.integers(0, 400), st.sampled_from([b"", b'"', b"\\", b"\\ud83d", b"\xf0", b"\n", b":"]), SLICES)
def test_a_damaged_body_is_refused_here_or_by_the_engine(body, place, damage, slice_size):
    place %= len(body)
    target.check(body[:place] + damage + body[place + 1 :], slice_size)


@pytest.mark.parametrize("seed", target.SEEDS, ids=range(len(target.SEEDS)))
def test_the_fuzzers_seeds_pass(seed):
    target.run(seed)


async def parsed(body):
    """The fields, what an engine would get, and the bytes that were counted."""
    strings, taken = LongStrings(), []
    fields = await strings.parse(bytearray(body), taken.append)
    return fields, b"".join(strings.pieces(fields)), sum(taken)


async def test_a_long_string_reaches_the_engine_byte_for_byte():
    url = b"data:image\\/png;base64," + b"QUJD\\/\\u0041" * 2000
    fields, sent, _ = await parsed(b'{"url" : "%b"}' % url)
    assert (len(fields["url"]) < 100, sent) == (True, b'{"url":"%b"}' % url)
    with pytest.raises(ApiError):
        await parsed(b'{"url" : "%b" "x"}' % url)


@pytest.mark.parametrize("ascii_only", [True, False])
@pytest.mark.parametrize("text", ['a "quote", 🙂\n', "\\", "é"])
async def test_a_long_text_is_set_aside_wherever_it_stands(text, ascii_only):
    value = {"content": text * 100_000, "prompt": [text * 100_000], "A1": text * 5000}
    fields, sent, taken = await parsed(json.dumps(value, ensure_ascii=ascii_only).encode())
    assert (len(str(fields)) < 300, taken, json.loads(sent) == value) == (True, 0, True)


async def test_commas_in_short_strings_are_not_values():
    value = {"rows": ["," * 4000] * 300}
    assert (await parsed(json.dumps(value).encode()))[0] == value


@pytest.mark.parametrize(
    ("value", "least"),
    [
        pytest.param(["a" * 4000 + "🙂"] * 100, 100 * 4000 * 4, id="wide texts"),
        pytest.param({'"' + "a" * 100_000 + "🙂": 1}, 100_000 * 4, id="a long key"),
        pytest.param([{"a": {"a": {}}}] * 2000, 2000 * (184 + 184 + 64), id="objects in a small body"),
    ],
)
async def test_what_is_decoded_is_counted(value, least):
    assert (await parsed(json.dumps({"a": value}).encode()))[2] > least


async def test_nothing_is_decoded_without_room_for_it():
    def refuse(size):
        raise ApiError.of(429, "full")

    with pytest.raises(ApiError, match="429"):
        await LongStrings().parse(bytearray(b'{"a":[%b malformed' % (b"[]," * 10_000)), refuse)
