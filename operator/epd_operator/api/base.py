"""This module defines what every section of the resource has in common, and the small types that several use."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetJsonSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema


class Section(BaseModel):
    """A Section is a mapping in the resource. The docstring under each field is its description in the CRD."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        """Drop nulls, as the API server does before the operator sees them, so that a file means the same offline."""
        if not isinstance(data, dict):
            return data
        droppable = {field.alias for field in cls.model_fields.values() if field.json_schema_extra != KEEP_NULL}
        return {key: value for key, value in data.items() if value is not None or key not in droppable}


class OneOf(Section):
    """A OneOf is a section that needs exactly one of its `alternatives`."""

    alternatives: ClassVar[tuple[str, ...]]

    @model_validator(mode="after")
    def _has_one_alternative(self) -> Self:
        if sum(getattr(self, name) is not None for name in self.alternatives) != 1:
            raise ValueError(f"needs exactly one of {', '.join(map(to_camel, self.alternatives))}")
        return self


KEEP_NULL: dict[str, Any] = {"nullable": True}
"""Marks a field whose null must reach its validator, because dropping it would change what the user meant."""


@dataclass(frozen=True)
class _Matching(AfterValidator):
    pattern: str

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # The API server's RE2 has no look-around, and editors' JavaScript has no inline flags.
        portable = not re.search(r"\(\?[^:]|\\[AZ1-9]", self.pattern)
        return handler(schema) | ({"pattern": f"^(?:{self.pattern})$"} if portable else {})


def matching(pattern: str, requirement: str) -> AfterValidator:
    """Return a validator like pydantic's `pattern`, whose error says in words what is wanted."""

    def check(text: str) -> str:
        # To the API server \w and \d are ASCII, and it must never refuse what passes here.
        if not (re.fullmatch(pattern, text, re.ASCII) and (text.isascii() or re.fullmatch(pattern, text))):
            raise ValueError(f"must be {requirement}, not {text[:100]!r}")
        return text

    return _Matching(check, pattern)


LABEL_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
"""A label's value, or its key without the prefix."""
LABEL_WORD_RULE = "at most 63 letters, digits, dashes, underscores and dots, with a letter or digit at each end"

DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"

LAST_PORT = 65535

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Port = Annotated[int, Field(ge=1, le=LAST_PORT)]
Text = Annotated[str, matching(r"[^\x00]*", "text without a NUL character")]
Word = Annotated[str, matching(r"[^-\s\x00]([^\x00\n]*[^\s\x00])?", "a name with no leading dash or outer spaces")]
Image = Annotated[str, matching(r"\w[-\w.:/@\[\]]*", "an image reference such as registry.example/name:tag")]
Namespace = Annotated[str, Field(max_length=63), matching(DNS_LABEL, "lower-case letters, digits and dashes")]
ObjectName = Annotated[
    str,
    Field(max_length=253),
    matching(rf"{DNS_LABEL}(\.{DNS_LABEL})*", "a Kubernetes name (lower-case letters, digits, dashes and dots)"),
]
