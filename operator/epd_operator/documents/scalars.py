"""This module gives unquoted words the meaning that they have to kubectl, and quotes text that could be misread.

kubectl's YAML is neither 1.1 nor 1.2, and it sends each value on as JSON.
"""

import base64
import math
import re
from collections.abc import Iterable
from typing import Any

import yaml

Scalar = str | int | float | bool | None

_TAG = "tag:yaml.org,2002:"
_TYPES = {f"{_TAG}int": (int,), f"{_TAG}float": (int, float), f"{_TAG}bool": (bool,), f"{_TAG}null": (type(None),)}

_MEANINGS: list[tuple[Scalar, str]] = [
    (None, " ~ null"),
    (True, "y yes true on"),
    (False, "n no false off"),
    (math.inf, ".inf .Inf +.inf +.Inf"),
    (-math.inf, "-.inf -.Inf"),
    (math.nan, ".nan .NaN"),
]
_WORDS = {
    spelling: meaning
    for meaning, words in _MEANINGS
    for word in words.split(" ")
    for spelling in (word, word.capitalize(), word.upper())
}

_INTEGERS = {
    base: re.compile(rf"[-+]?{digits}")
    for base, digits in {16: "0[xX][0-9a-fA-F]+", 8: "0[oO]?[0-7]+", 2: "0[bB][01]+", 10: "[1-9][0-9]{0,19}"}.items()
}
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def read_plain(text: str) -> Scalar:
    """Return the value of an unquoted scalar.

    Dates and 1:30 stay text, and 010 is 8. 1e9 and 2.0 are integers, because that is how Go writes them in JSON.
    """
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or (text[0] == "." and re.search(r"(?<![0-9])_|_(?![0-9])", text)):
        return text
    digits = text.replace("_", "")
    for base, form in _INTEGERS.items():
        if form.fullmatch(digits) and -(2**63) <= (integer := int(digits, base)) < 2**64:
            return integer
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def read_tagged(tag: str, text: str) -> Scalar:
    """Return the value of a scalar with a tag such as !!int, or raise ValueError if it does not fit the tag."""
    if tag == f"{_TAG}binary":
        return base64.b64decode(text).decode(errors="replace")
    if tag not in _TYPES:
        return text
    if type(value := read_plain(text)) not in _TYPES[tag]:
        raise ValueError(text)
    return value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads 1e9, 0o7 and y as numbers and booleans, where PyYAML sees text that needs no quotes.
        ambiguous = data.lower() in {"y", "n"} or (data[:1] in "+-.0123456789" and not data.startswith("--"))
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_documents(objects: Iterable[dict[str, Any]]) -> str:
    """Return the objects as YAML that means the same to every reader."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)
