"""This module fills in the templates. Every value is written as JSON, so no text can become YAML structure."""

import json
import re
from typing import Any

import jinja2
import yaml

Object = dict[str, Any]

# JSON leaves these as they are, and YAML refuses them or reads them as line breaks.
_UNSAFE_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def quote(value: object) -> str:
    """Return JSON that a YAML parser reads back unchanged."""
    if isinstance(value, jinja2.Undefined):
        return str(value)  # raises, naming the variable
    # Not `ensure_ascii`: YAML does not join the surrogate pairs that it would write.
    return _UNSAFE_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("epd_operator.render"),
    undefined=jinja2.StrictUndefined,
    finalize=quote,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def fill(template: str, /, **values: object) -> list[Object]:
    return list(yaml.load_all(_ENVIRONMENT.get_template(template).render(values), yaml.CSafeLoader))
