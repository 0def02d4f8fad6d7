"""Parses YAML or JSON into one kind of event, a piece at a time, so that a file can be refused before it is built."""

import contextlib
import json
import re
from collections.abc import Iterator

import yaml

from epd_operator.documents.text import UNDECODED

Events = Iterator[tuple[int, yaml.Event]]
"""Each with its line."""

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_SEPARATOR = re.compile(r"^---(?=\s|\Z)", re.MULTILINE)
_NO_CONTENT = re.compile(r"(?:\s|#.*|^%.*)*+", re.MULTILINE)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_PASTED = re.compile(r"^```|(?:^ *-?|:)\xa0", re.MULTILINE)
_JSON_SPACE = re.compile(r"[ \t\n]*")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[-+.\w]+')
_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote text that starts with @, ` or %",
    "tab character": "indent with spaces, not tabs",
    "mapping values are not allowed": "check the indentation, and quote text that holds ': '",
    "did not find expected key": "check the indentation",
    "unknown escape": "put text with backslashes in single quotes",
}


class Malformed(Exception):
    """The rest of a document cannot be read."""

    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


def split(text: str) -> Iterator[Events]:
    """Like kubectl, cuts at each --- before it parses, so one broken document does not hide the next."""
    line = 1
    for piece in _SEPARATOR.split(text):
        if not _NO_CONTENT.fullmatch(piece):
            yield _events(piece, line)
        line += piece.count("\n")


def _events(text: str, line: int) -> Events:
    """JSON is not quite YAML: tabs, surrogate pairs and objects in a row all differ."""
    try:
        _check_json(text)
    except json.JSONDecodeError as error:
        try:
            yield from _yaml_events(text, line)
        except Malformed:
            if re.match(r'\s*(\{\s*"|(\{\s*)?/[/*])', text):
                reason = "it has no comments; remove this one" if text.startswith("/", error.pos) else error.msg
                raise Malformed(line + error.lineno - 1, f"not valid JSON: {reason}") from error
            raise
    else:
        yield from _json_events(text, line)


def _check_json(text: str) -> None:
    decoder, position = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len), 0
    with contextlib.suppress(RecursionError):  # the events will show the same depth, and its line
        while (space := _JSON_SPACE.match(text, position)) and space.end() < len(text):
            if text[space.end()] not in "{[":
                raise json.JSONDecodeError("Expecting an object", text, space.end())
            _, position = decoder.raw_decode(text, space.end())


def _json_events(text: str, line: int) -> Events:
    for found in _JSON_TOKEN.finditer(text):
        match token := found[0]:
            case "\n":
                line += 1
            case "{":
                yield line, yaml.MappingStartEvent(None, None, True)
            case "[":
                yield line, yaml.SequenceStartEvent(None, None, True)
            case "}" | "]":
                yield line, yaml.CollectionEndEvent()
            case _ if token.startswith('"'):
                string = re.sub("[\ud800-\udfff]", UNDECODED, json.loads(token))
                yield line, yaml.ScalarEvent(None, None, (False, True), string)
            case _:
                yield line, yaml.ScalarEvent(None, None, (True, False), token)


def _yaml_events(text: str, line: int) -> Events:
    if control := _CONTROL.search(text):
        line += text.count("\n", 0, control.start())
        raise Malformed(line, f"not valid YAML: remove the control character U+{ord(control[0]):04X}")
    try:
        for event in yaml.parse(text, _LOADER):
            if isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent):
                yield line + (event.start_mark.line if event.start_mark else 0), event
    except yaml.MarkedYAMLError as error:
        last = text.rstrip("\n").count("\n")
        at, since = (min(mark.line, last) if mark else 0 for mark in (error.problem_mark, error.context_mark))
        context = f" {error.context} from line {line + since}" if error.context_mark and since != at else ""
        raise Malformed(line + at, f"not valid YAML: {error.problem}{context}{_hint(text, line, error)}") from error


def _hint(text: str, line: int, error: yaml.MarkedYAMLError) -> str:
    if pasted := _PASTED.search(text):
        line += text.count("\n", 0, pasted.start())
        fix = "remove the Markdown fence" if "`" in pasted[0] else "put a plain space for the no-break space"
        return f"; {fix} on line {line}"
    return next((f"; {hint}" for sign, hint in _HINTS.items() if sign in str(error.problem)), "")
