"""A request's JSON: setting strings aside changes neither what it means nor the bytes that media ids cover."""

import asyncio
import codecs
import json
import re
from contextlib import contextmanager

import msgspec

from epd_router.api import json_strings, request_json
from epd_router.api.request_json import MAX_DEPTH, LongStrings
from epd_router.errors import ApiError

_LONG = 8
_STRING = re.compile(rb'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_KEYS_END = re.compile(rb'[a-z]"\s{0,4}:\s{0,4}\Z')
_LOOP = asyncio.new_event_loop()


@contextmanager
def _scaled_down(slice_size):
    """Make short inputs have long strings and many slices."""
    before = json_strings.LONG, json_strings.SLICE, request_json._SLIGHT
    json_strings.LONG, json_strings.SLICE, request_json._SLIGHT = _LONG, slice_size, _LONG
    try:
        yield
    finally:
        json_strings.LONG, json_strings.SLICE, request_json._SLIGHT = before


def _plainly(body):
    """The object that a plain parser reads, or None."""
    try:
        return msgspec.json.decode(body, type=dict)
    except (ValueError, RecursionError):
        return None


def _as_ids_cover_it(body, size):
    """A valid body, decoded and encoded, but for the long strings that follow a key and have no quote."""
    strings = LongStrings()

    def kept(match):
        is_plain = size > 2 * _LONG and len(match[1]) > _LONG and b'"' not in match[1] and match[1][-1:] != b"\\"
        if is_plain and _KEYS_END.search(body, max(0, match.start() - 11), match.start()):
            return b'"%b"' % strings.hold(match[1]).encode()
        return match[0]

    return b"".join(strings.pieces(msgspec.json.decode(_STRING.sub(kept, body))))


def _depth(value):
    level, depth = [value], 0
    while level := [one for one in level if isinstance(one, dict | list)]:
        level, depth = [inner for one in level for inner in (one.values() if isinstance(one, dict) else one)], depth + 1
    return depth


def _repeats_a_key(text):
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def check(body, slice_size):
    """Raise unless the body is read as a plain parser reads it. Return whether a string was set aside."""
    text, strings = body.removeprefix(codecs.BOM_UTF8), LongStrings()
    expected = _plainly(text)
    try:
        with _scaled_down(slice_size):
            fields = _LOOP.run_until_complete(strings.parse(bytearray(body), lambda _: None))
    except ApiError as error:
        assert error.status == 400
        assert expected is None or _depth(expected) > MAX_DEPTH, "a valid body was refused"
        return False
    sent = b"".join(strings.pieces(fields))
    if expected is None:
        # An engine checks the plain strings, unless a later field of the same name has replaced the faulty one.
        blanked = _STRING.sub(lambda match: match[0] if _plainly(b'{"":%b}' % match[0]) else b'""', text)
        assert _plainly(sent) is None or _repeats_a_key(blanked), "a faulty body was made valid"
        return False
    assert _depth(expected) <= MAX_DEPTH
    assert json.loads(sent) == expected
    assert sent == _as_ids_cover_it(text, len(body))
    return fields != expected


def run(data: bytes) -> None:
    """The first byte chooses the size of a slice."""
    if data:
        check(data[1:], 16 + data[0] % 32)


SEEDS = [
    b'\0{"messages":[{"content":[{"image_url":{"url":"data:image\\/png;base64,QUJD\\/\\u0041QUJD"}}]}],"n":1.5e3}',
    b'\1{"a":"one \\"two\\", three\\\\","b" : ["\\ud83d\\ude42 \\u00e9 \xf0\x9f\x99\x82\xc3\xa9 [{,:\\n\\\\\\" more"]}',
    b'\2\xef\xbb\xbf{"a long key with \\" in it"   :{"A":"a long text after a capital","a":null,"a":true}}',
    b'\3{"a":' + b"[" * 127 + b"]" * 127 + b"}",
]
