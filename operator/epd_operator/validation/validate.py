"""From a document to a checked resource, or to all that is wrong with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import ValidationError

from epd_connector.contracts.labels import ROLES
from epd_operator.api.cluster import EPDCluster
from epd_operator.api.field_error import FieldError, Severity
from epd_operator.validation.checks import run_checks
from epd_operator.validation.shape import explain

# They bound the memory and the time that a review takes.
_MOST_VALUES, _MOST_MISTAKES = 100_000, 1000


@dataclass(frozen=True)
class Validation:
    cluster: EPDCluster | None
    """The resource, only if there are no errors."""

    errors: Sequence[FieldError]
    warnings: Sequence[FieldError]


def validate(document: Mapping[str, Any]) -> Validation:
    fields = _as_written(document)
    if list(islice(_values(fields), _MOST_VALUES, _MOST_VALUES + 1)):
        return _sorted(None, [FieldError("spec", f"has over {_MOST_VALUES} values, too many to check; use fewer")])
    try:
        cluster = EPDCluster.model_validate(fields)
    except ValidationError as failure:
        if (count := failure.error_count()) > _MOST_MISTAKES:
            return _sorted(None, [FieldError("spec", f"has {count} mistakes, too many to list; check its indentation")])
        return _sorted(None, list(explain(failure, EPDCluster)))
    return _sorted(cluster, run_checks(cluster.spec))


def validate_stored(live: Mapping[str, Any]) -> Validation:
    return validate(_of_the_user(live))


def parse_stored(live: Mapping[str, Any]) -> EPDCluster | None:
    try:
        return EPDCluster.model_validate(_as_written(_of_the_user(live)))
    except ValidationError:
        return None


def _of_the_user(live: Mapping[str, Any]) -> dict[str, Any]:
    """The API server has checked the rest of the metadata, to which a later Kubernetes may add fields."""
    return {**live, "metadata": {key: live["metadata"][key] for key in ("name", "namespace", "uid")}}


def _as_written(document: Mapping[str, Any]) -> dict[str, Any]:
    """Server-side apply stores null where it has removed a pool's last field, though the user wrote {}."""
    fields = {key: value for key, value in document.items() if key != "status"}
    metadata, spec = fields.get("metadata"), fields.get("spec")
    if isinstance(metadata, dict) and "uid" in metadata and isinstance(spec, dict):
        fields["spec"] = {key: {} if value is None and key in ROLES else value for key, value in spec.items()}
    return fields


def _values(node: object) -> Iterator[object]:
    yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _values(child)


def _sorted(cluster: EPDCluster | None, found: Sequence[FieldError]) -> Validation:
    errors = [problem for problem in found if problem.severity is Severity.ERROR]
    return Validation(
        None if errors else cluster, errors, [problem for problem in found if problem.severity is Severity.WARNING]
    )
