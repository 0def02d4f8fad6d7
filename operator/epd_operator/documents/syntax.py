"""This module parses a file's bytes with ruamel.yaml, and words its errors for someone who edits the file.

The library decodes the bytes, and reads JSON as the YAML that it is. It yields one event at a time, so that a hostile
file can be refused before it is built.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import CollectionEndEvent, Event, NodeEvent
from ruamel.yaml.parser import Parser
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tokens import FlowMappingStartToken

_LINES_BACK = 3  # how far above an error its cause may be, as the parser takes such lines for text
_PASTED = {
    r"^```": "remove the Markdown fence",
    r"(?:^ *-?|:)\xa0": "put a plain space for the no-break space",
    r"^[ \t]*/[/*]": "JSON has no comments, so remove the one",
}
_HINTS = {
    "'\\t' that cannot start": "indent with spaces, not tabs",
    "cannot start any token": "quote text that starts with @, ` or %",
    "mapping values are not allowed": "check the indentation, and quote text that holds ': '",
    "expected <block end>": "check the indentation",
    "unknown escape": "put text with backslashes in single quotes",
}


class Malformed(Exception):
    """This is raised when the rest of a file cannot be read."""

    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


class _Scanner(Scanner):
    def scan_to_next_token(self) -> None:
        """Also skip what kubectl does: a tab that is no indentation, and the byte-order mark of an appended file."""
        super().scan_to_next_token()
        while self.reader.peek() == "\ufeff" or (self.reader.peek() == "\t" and not self.allow_simple_key):
            self.reader.forward()
            super().scan_to_next_token()


class _Parser(Parser):
    def parse_document_start(self) -> Any:
        """Also take JSON objects that follow each other without `---`, as jq prints them and kubectl reads them."""
        if self.scanner.check_token(FlowMappingStartToken):
            return self.parse_implicit_document_start()
        return super().parse_document_start()


def parse(content: bytes) -> Iterator[Event]:
    """Yield the events of every value in the file, or raise Malformed."""
    yaml, line = YAML(typ="safe", pure=True), 1
    yaml.Scanner, yaml.Parser = _Scanner, _Parser
    try:
        for event in yaml.parse(content):
            line = line_of(event)
            if isinstance(event, NodeEvent | CollectionEndEvent):
                yield event
    except ReaderError as error:
        raise _bad_character(error, content, yaml.reader.encoding) from error
    except MarkedYAMLError as error:
        raise _bad_syntax(error) from error
    except (AssertionError, OverflowError, ValueError) as error:  # how it refuses %YAML 1.3 and "\UFFFFFFFF"
        raise Malformed(line, f"not valid YAML: an escape or a directive is out of range ({error})") from error


def line_of(event: Event) -> int:
    return int(event.start_mark.line) + 1


def _bad_character(error: ReaderError, content: bytes, encoding: str) -> Malformed:
    """The library counts characters up to a forbidden one, and bytes up to one that it cannot decode."""
    if error.encoding == "unicode":
        before = content.decode(encoding)[: error.position]
        message = f"not valid YAML: remove the control character U+{error.character:04X}, or save the file as UTF-8"
    else:
        before = content[: error.position].decode(encoding)
        message = f"holds bytes that are not {encoding.upper()}; save the file as UTF-8"
    return Malformed(len(f"{before}.".splitlines()), message)


def _bad_syntax(error: MarkedYAMLError) -> Malformed:
    text = error.problem_mark.buffer.rstrip("\0\r\n")
    line = min(error.problem_mark.line, len(text.splitlines()) - 1) + 1
    since = error.context_mark.line + 1 if error.context_mark else line
    context = f" {error.context} from line {since}" if since < line else ""
    hints = [
        f"; {fix} on line {number}"
        for number, written in enumerate(text.splitlines()[:line], start=1)
        for sign, fix in _PASTED.items()
        if number >= since - _LINES_BACK and re.search(sign, written)
    ]
    if re.search(r"\S *\t[ \t]*(\Z|.\Z)", text[: error.problem_mark.pointer + 1]):
        hints.append("; remove the tab, or quote the text that holds it")
    hints += [f"; {hint}" for sign, hint in _HINTS.items() if sign in error.problem]
    return Malformed(line, f"not valid YAML or JSON: {error.problem}{context}{hints[0] if hints else ''}")
