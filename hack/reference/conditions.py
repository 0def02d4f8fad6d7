"""This lists the status conditions and their reasons, from the docstrings of the controller's enums."""

import inspect
from enum import StrEnum

from hack.reference.markdown import attribute_docstrings, required, table

from epd_operator.controller import conditions


def _section(condition: type[StrEnum]) -> str:
    summary = inspect.cleandoc(required(f"the condition {condition.__name__}", condition.__doc__))
    texts, rows = attribute_docstrings(condition), []
    for reason in condition:
        meaning, _, cure = required(f"the reason {reason}", texts.get(reason.name)).partition("\n\n")
        if reason in conditions.STALLING and condition is not conditions.Stalled:
            meaning += " It also sets `Stalled`."
        rows.append((f"`{reason}`", meaning, cure))
    heads = "Reason", "Meaning", "What to do"
    return f"## {condition.__name__}\n\n{summary}\n\n{table(heads, rows)}"


def page() -> str:
    types = [each for each in vars(conditions).values() if each in StrEnum.__subclasses__()]
    return "\n\n".join(
        [
            "# Conditions",
            "`epd status NAME` and `kubectl describe epd/NAME` show each condition with its reason and message. The\n"
            "column `REASON` of `kubectl get epd` is that of `Ready`. Several conditions can have one reason, which\n"
            "is listed only once.",
            *map(_section, types),
        ]
    )
