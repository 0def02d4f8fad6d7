"""The metrics reference lists the alerts, every `epd_*` metric, and the values of the labels `reason` and `outcome`."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum

import yaml
from hack.reference.markdown import attribute_docstrings, quoted, required, table
from prometheus_client import CollectorRegistry

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.metrics import DISK_METRICS, ENCODER_PREFIX, KV_PREFIX, TRANSFER_METRICS, Metric
from epd_connector.contracts.router_config import Config, SkipReason
from epd_connector.disk.faults import Fault
from epd_operator.controller.metrics import Metrics as OperatorMetrics
from epd_router.errors import FailureReason, RefusalReason
from epd_router.telemetry.metrics import Metrics as RouterMetrics
from epd_router.telemetry.metrics import MigrationOutcome
from rig.paths import CHECKOUT

_ALERTS = CHECKOUT / "charts/epd-operator/monitoring/alerts.yaml"
_HEADS = "Name", "Type", "Labels", "Meaning"


def _meaning(name: str, text: str | None) -> str:
    return required(name, text).removesuffix(".")


def _alerts() -> str:
    source = _ALERTS.read_text()
    comments = dict(re.findall(r"- alert: (\w+)\n((?: *# .*\n)*)", source))
    rows = []
    for rule in (rule for group in yaml.safe_load(source)["groups"] for rule in group["rules"]):
        name = rule["alert"]
        text = _meaning(name, re.sub(r"(?m)^ *# ", "", comments[name]).strip())
        rows.append([f"`{name}`", rule["labels"]["severity"], rule["for"], text])
    return table(["Alert", "Severity", "For", "Fires when"], rows)


def _row(name: str, kind: str, labels: Iterable[str], text: str) -> list[str]:
    exposed = f"{name}_total" if kind == "counter" else name
    return [f"`{exposed}`", kind, quoted(labels), _meaning(name, text)]


def _registered(registry: CollectorRegistry) -> str:
    rows = []
    for family in sorted(registry.collect(), key=lambda family: family.name):
        if family.name.startswith("epd_"):
            # No public call gives the labels of a metric that has no series yet.
            labels = getattr(registry._names_to_collectors.get(family.name), "_labelnames", None)
            labels = family.samples[0].labels if labels is None else labels
            rows.append(_row(family.name, family.type, labels, family.documentation))
    return table(_HEADS, rows)


def _of_the_operator() -> str:
    metrics = OperatorMetrics()
    metrics.observe(("a", "a"), {"status": {"conditions": [{"type": "a", "status": "a", "reason": "a"}]}})
    return _registered(metrics.registry)


def _of_engines(metrics: Mapping[str, Metric]) -> str:
    rows = (_row(name, "gauge" if one.gauge else "counter", one.labels, one.help) for name, one in metrics.items())
    return table(_HEADS, rows)


def _values(label: str, values: type[StrEnum]) -> str:
    texts = attribute_docstrings(values)
    rows = ([f"`{value}`", _meaning(value, texts.get(value.name))] for value in values)
    return table([f"`{label}`", "Cause and cure"], rows)


def page() -> str:
    return f"""
# Metrics and alerts

[Monitor](../monitoring.md) says how to scrape them.

## Alerts

{_alerts()}

## The operator

{_of_the_operator()}

## The router

{_registered(RouterMetrics(Config("a", frozenset())).registry)}

## Engines

Engines have vLLM's own metrics, and with the bundled connectors these. Each name begins with `{ENCODER_PREFIX}_` for
embeddings or `{KV_PREFIX}_` for KV cache, and also has vLLM's labels `model_name` and `engine`.

{_of_engines(TRANSFER_METRICS)}

The disks' series appear with an engine's first request. `tier` is `ssd`, `hdd` or `shared`.

{_of_engines(DISK_METRICS)}

## Why a call failed

In `epd_router_engine_failures_total`, `epd_router_fallbacks_total` and `epd_router_migrations_total`. A fallback can
also have [a transfer's reason](#why-a-transfer-failed).

{_values("reason", FailureReason)}

## Why a transfer failed

In the engines' `failures_total` and `recomputations_total`.

{_values("reason", Reason)}

## Why a request was refused

In `epd_router_refusals_total`.

{_values("reason", RefusalReason)}

## Why a pool was skipped

In `epd_router_skips_total`. A skip is no fault.

{_values("reason", SkipReason)}

## Whether a stream moved

In `epd_router_migrations_total`.

{_values("outcome", MigrationOutcome)}

## Why a disk failed

In the engines' `disk_failures_total`.

{_values("reason", Fault)}
"""
