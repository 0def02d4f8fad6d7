"""From a document to a checked resource, or to all that is wrong with it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from epd_operator.spec.checks import run_checks
from epd_operator.spec.cluster import EPDCluster
from epd_operator.spec.problems import Problem, Risk
from epd_operator.spec.wording import explain


@dataclass(frozen=True)
class Review:
    cluster: EPDCluster | None
    """The resource, only if there are no errors."""

    errors: Sequence[Problem]
    warnings: Sequence[Problem]


def review(document: Mapping[str, Any]) -> Review:
    fields = {key: value for key, value in document.items() if key != "status"}
    try:
        cluster = EPDCluster.model_validate(fields)
    except ValidationError as failure:
        return Review(None, [*explain(failure, EPDCluster), *_errors_in_the_rest(fields)], [])
    found = run_checks(cluster.spec)
    errors = [problem for problem in found if not isinstance(problem, Risk)]
    return Review(None if errors else cluster, errors, [problem for problem in found if isinstance(problem, Risk)])


def _errors_in_the_rest(fields: dict[str, Any]) -> list[Problem]:
    """Runs the checks without the fields that cannot be read, so that one typo does not hide the other mistakes."""
    rest = {
        "apiVersion": "epd.dev/v1alpha1",
        "kind": "EPDCluster",
        "metadata": {"name": "unchecked"},
        "spec": copy.deepcopy(fields.get("spec")),
    }
    while True:
        try:
            spec = EPDCluster.model_validate(rest).spec
        except ValidationError as failure:
            culprits = [found for error in failure.errors() if (found := _deepest_field(rest, error["loc"]))]
            if not culprits:
                return []
            for section, name in culprits:
                section.pop(name, None)
        else:
            return [problem for problem in run_checks(spec) if not isinstance(problem, Risk)]


def _deepest_field(node: object, location: Sequence[int | str]) -> tuple[dict[Any, Any], int | str] | None:
    """The last field on the way to `location`. A list goes whole, or its other items would be renumbered."""
    if not location or not isinstance(node, dict) or location[0] not in node:
        return None
    return _deepest_field(node[location[0]], location[1:]) or (node, location[0])
