"""This module holds what the API server demands of a pod template's common values, beyond their types."""

import re
from collections.abc import Iterator
from typing import Any

from epd_operator.api.base import LABEL_WORD, LABEL_WORD_RULE, LAST_PORT
from epd_operator.api.field_error import FieldError, did_you_mean
from epd_operator.api.pod_merge import Template

_DNS = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"

_NAME = _DNS, "at most 63 lower-case letters, digits and dashes"
_OBJECT = rf"({_DNS}(\.{_DNS})*)?", "a Kubernetes name (lower-case letters, digits, dashes and dots)"
_KEY = (
    rf"((?=[^/]{{1,253}}/){_DNS}(\.{_DNS})*/)?{LABEL_WORD}",
    f"an optional lower-case prefix and slash, then {LABEL_WORD_RULE}",
)
_VALUE = rf"({LABEL_WORD})?", LABEL_WORD_RULE
_SUB_PATH = r"(?!/)(?!(.*/)?\.\.(/|$)).*", "a relative path without '..'"

POD_FIELD = (
    r"metadata\.(name|namespace|uid|(labels|annotations)\['[^']+'\])|spec\.(nodeName|serviceAccountName)"
    r"|status\.(hostIP|podIP)s?",
    "a field that Kubernetes gives variables, such as metadata.name, spec.nodeName or status.podIP",
)

_FORMS = {
    ("Container", "name"): _NAME,
    ("Container", "image"): (r"\S+", "an image reference such as registry.example/name:tag"),
    ("Volume", "name"): _NAME,
    ("VolumeMount", "mountPath"): (r"/.*", "an absolute path"),
    ("VolumeMount", "subPath"): _SUB_PATH,
    ("HostPathVolumeSource", "path"): (r"(?!.*/\.\.(/|$))/.*", "an absolute path without '..'"),
    ("ContainerPort", "name"): (
        r"(?=.*[a-z])(?=.{1,15}$)[a-z0-9]+(-[a-z0-9]+)*",
        "at most 15 lower-case letters, digits and dashes",
    ),
    ("EnvVar", "name"): (r"[ -<>-~]+", "a variable's name, such as HTTPS_PROXY"),
    ("Toleration", "key"): (f"({_KEY[0]})?", _KEY[1]),
    ("Toleration", "value"): _VALUE,
    ("NodeSelectorRequirement", "key"): _KEY,
    ("LabelSelectorRequirement", "key"): _KEY,
    **{("PodSpec", name): _OBJECT for name in ("serviceAccountName", "priorityClassName", "runtimeClassName")},
}

_SET_OPERATORS = "In", "NotIn", "Exists", "DoesNotExist"
_CHOICES = {
    ("PodSpec", "restartPolicy"): ("Always",),
    ("PodSpec", "dnsPolicy"): ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
    ("Container", "imagePullPolicy"): ("Always", "IfNotPresent", "Never"),
    ("ContainerPort", "protocol"): ("TCP", "UDP", "SCTP"),
    ("Toleration", "operator"): ("Equal", "Exists", "Lt", "Gt"),
    ("Toleration", "effect"): ("NoSchedule", "PreferNoSchedule", "NoExecute"),
    ("NodeSelectorRequirement", "operator"): (*_SET_OPERATORS, "Gt", "Lt"),
    ("LabelSelectorRequirement", "operator"): _SET_OPERATORS,
    ("TopologySpreadConstraint", "whenUnsatisfiable"): ("DoNotSchedule", "ScheduleAnyway"),
    ("SeccompProfile", "type"): ("RuntimeDefault", "Localhost", "Unconfined"),
    ("HostPathVolumeSource", "type"): (
        *("Directory", "DirectoryOrCreate", "File", "FileOrCreate"),
        *("Socket", "CharDevice", "BlockDevice"),
    ),
}

_RANGES = {
    ("ContainerPort", "containerPort"): (1, LAST_PORT),
    ("ContainerPort", "hostPort"): (0, LAST_PORT),
    ("PreferredSchedulingTerm", "weight"): (1, 100),
    ("WeightedPodAffinityTerm", "weight"): (1, 100),
    ("TopologySpreadConstraint", "maxSkew"): (1, 2**31 - 1),
}

_LABELS = {("ObjectMeta", "labels"), ("PodSpec", "nodeSelector"), ("LabelSelector", "matchLabels")}


def errors_in_value(kind: str, field: str, value: Any, path: str) -> Iterator[FieldError]:
    """Yield what is wrong with a value that has the right type for this field of a `kind`."""
    if form := _FORMS.get((kind, field)):
        yield from _unless_it_has(form, value, path)
    if (choices := _CHOICES.get((kind, field))) and value not in (*choices, ""):
        hint = did_you_mean(value.title(), choices)
        yield FieldError(path, f"must be {' or '.join(choices)}" + (f"; {hint}" if hint else ""))
    if (bounds := _RANGES.get((kind, field))) and not bounds[0] <= value <= bounds[1]:
        yield FieldError(path, f"must be from {bounds[0]} to {bounds[1]}")
    if (kind, field) in _LABELS or field == "annotations":
        yield from _in_labels(value, path)


def _unless_it_has(form: tuple[str, str], text: str, path: str) -> Iterator[FieldError]:
    if not re.fullmatch(form[0], text):
        yield FieldError(path, f"must be {form[1]}, not {text!r}")


def _in_labels(labels: dict[str, str | None], path: str) -> Iterator[FieldError]:
    are_annotations = path.endswith(".annotations")
    for key, value in labels.items():
        if not re.fullmatch(_KEY[0], key.lower() if are_annotations else key):
            yield FieldError(f"{path}.{key}", f"the key must be {_KEY[1]}")
        elif value and not are_annotations:
            yield from _unless_it_has(_VALUE, value, f"{path}.{key}")


def contradictions(node: Template, kind: str) -> Iterator[str]:
    """Yield the conflicts among the fields of a `kind`, each of which is right on its own."""
    given = {key: value for key, value in node.items() if value is not None}
    if kind in {"Volume", "EnvVarSource", "EnvFromSource"} and len(given.keys() - {"name", "prefix"}) != 1:
        example = {"Volume": "emptyDir: {}", "EnvVarSource": "secretKeyRef", "EnvFromSource": "secretRef"}[kind]
        yield f"needs exactly one source, such as {example}"
    if kind == "EnvVar" and given.get("value") and "valueFrom" in given:
        yield "has both value and valueFrom; keep one"
    if (
        kind == "EnvVarSource"
        and "fieldRef" in given
        and not re.fullmatch(POD_FIELD[0], given["fieldRef"]["fieldPath"])
    ):
        yield f"fieldRef.fieldPath must be {POD_FIELD[1]}"
    if kind == "Toleration":
        yield from _in_toleration(given)
    if kind in {"NodeSelectorRequirement", "LabelSelectorRequirement"}:
        wants_values = given["operator"] not in {"Exists", "DoesNotExist"}
        if wants_values != bool(given.get("values")):
            yield f"with the operator {given['operator']} it {'needs' if wants_values else 'takes no'} values"


def _in_toleration(given: Template) -> Iterator[str]:
    if given.get("operator") == "Exists" and given.get("value"):
        yield "with the operator Exists it takes no value; remove one of them"
    if given.get("operator") != "Exists" and not given.get("key"):
        yield "needs a key, or the operator Exists to tolerate every taint"
    if "tolerationSeconds" in given and given.get("effect") != "NoExecute":
        yield "tolerationSeconds needs the effect NoExecute"
