"""From the bytes that an editor or a shell saved to text."""

import json
import re
from typing import NamedTuple

UNDECODED = "\ufffd"


class Text(NamedTuple):
    content: str

    lossy: bool
    """Some bytes became UNDECODED. kubectl does the same, which is harmless in a comment."""


def decode(content: bytes) -> Text:
    parts = [content]
    # UTF-8 never holds these bytes, so they are the mark of a UTF-16 file that `cat` has appended.
    if json.detect_encoding(content).startswith("utf-8") and (mark := re.search(b"\xff\xfe|\xfe\xff", content)):
        parts = [content[: mark.start()], content[mark.start() :]]
    try:
        text, lossy = "".join(part.decode(json.detect_encoding(part)) for part in parts), False
    except UnicodeDecodeError:
        text, lossy = "".join(part.decode(json.detect_encoding(part), errors="replace") for part in parts), True
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Text(re.sub(r"(?m)^\ufeff+|(?<=\})\ufeff(?=\{)", "", text), lossy)
