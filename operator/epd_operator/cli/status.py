"""`epd status` shows one running cluster on one screen."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from epd_connector.contracts.routes import ATTAINMENT_WINDOW
from epd_operator.api.status import reported_pods
from epd_operator.cli.inputs import Context, Name, Namespace
from epd_operator.cli.output import columns, say
from epd_operator.plan.pod_layout import EVERY_ROLE
from epd_operator.render import Object

_EVENTS_SHOWN = 6
_NARROWEST_MESSAGE = 40
_NOTHING_TO_ADD = {"Valid", "PodsReady", "Complete", "NoFault"}


def status(name: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Show a running EPDCluster's conditions, pools, pods and latest events."""
    from epd_operator.cli.lookup import events_of, look_up

    cluster, events = look_up(name, namespace, context, events_of)
    for line in screen(cluster, events, datetime.now(UTC), shutil.get_terminal_size((120, 24)).columns):
        say(line, err=False)


def screen(cluster: Object, events: Sequence[Object], now: datetime, width: int) -> Iterator[str]:
    """Yield the lines that describe the cluster, wrapped to `width`."""
    metadata, status = cluster["metadata"], cluster.get("status", {})
    connectors = ", ".join(f"{cache}: {name}" for cache, name in status.get("connectors", {}).items())
    commits = ", ".join(f"{commit} ({ref})" for ref, commit in status.get("commits", {}).items())
    facts = {
        "Cluster": f"{metadata['namespace']}/{metadata['name']}",
        "Model": cluster["spec"]["model"]["name"],
        **({"Commit": commits} if commits else {}),
        "Topology": f"{status.get('topology', '-')}{f' ({connectors})' if connectors else ''}",
        "Endpoint": status.get("endpoint", "-"),
    }
    if (percent := status.get("sloAttainmentPercent")) is not None:
        facts["SLO"] = f"{percent}% of requests met the targets in the last {ATTAINMENT_WINDOW // 60}m (objective: 90%)"
    yield from (f"{f'{label}:':10}{text}" for label, text in facts.items())
    conditions = status.get("conditions", [])
    if not conditions or conditions[0]["observedGeneration"] != metadata["generation"]:
        yield from ("", "The operator has not seen the latest spec. Does it run, and watch this namespace?")
    if pods := reported_pods(cluster):
        rows = [_pool(role, pods[role]) for role in EVERY_ROLE if role in pods]
        yield from ("", *columns(["POOL", "READY", "UPDATED", "REVISION", "RUNTIME"], rows))
        for role in (role for role in EVERY_ROLE if "scaling" in pods.get(role, {})):
            yield from textwrap.wrap(f"{role}: {pods[role]['scaling']}", width, subsequent_indent="  ")
    if conditions:
        rows = [
            [each["type"], each["status"], each["reason"], _age(each["lastTransitionTime"], now)] for each in conditions
        ]
        yield from ("", *_with_messages(["CONDITION", "STATUS", "REASON", "FOR"], rows, _news(conditions), width))
    if latest := sorted(events, key=lambda each: int(each["metadata"]["resourceVersion"]))[-_EVENTS_SHOWN:]:
        rows = [[_age(each["metadata"]["creationTimestamp"], now), each.get("reason")] for each in latest]
        messages = [
            textwrap.shorten(each.get("message", ""), max(width - 30, _NARROWEST_MESSAGE), placeholder=" ...")
            for each in latest
        ]
        yield from ("", *_with_messages(["AGO", "EVENT"], rows, messages, width))


def _pool(role: str, pods: Object) -> list[object]:
    runtime = f"{pods.get('runtimeImage', '-')}{' (older than the operator)' if pods.get('olderRuntime') else ''}"
    return [role, f"{pods['readyReplicas']}/{pods['replicas']}", pods["updatedReplicas"], pods.get("revision"), runtime]


def _news(conditions: Sequence[Object]) -> list[str]:
    """Return each condition's message, or nothing where it would repeat the reason or an earlier message."""
    messages: list[str] = []
    for each in conditions:
        is_said = each["reason"] in _NOTHING_TO_ADD or any(each["message"] in earlier for earlier in messages)
        messages.append("" if is_said else each["message"])
    return messages


def _with_messages(heads: list[str], rows: list[list[object]], messages: list[str], width: int) -> Iterator[str]:
    head, *starts = columns([*heads, "MESSAGE"], [[*row, ""] for row in rows])
    indent = head.index("MESSAGE")
    room = max(_NARROWEST_MESSAGE, width - indent)
    yield head
    for start, message in zip(starts, messages, strict=True):
        lines = [part for line in message.splitlines() for part in textwrap.wrap(line, room, break_on_hyphens=False)]
        for number, line in enumerate(lines or [""]):
            yield f"{'' if number else start:{indent}}{line}".rstrip()


def _age(then: str, now: datetime) -> str:
    seconds = max(0, int((now - datetime.fromisoformat(then)).total_seconds()))
    unit, size = next(
        ((unit, size) for unit, size in (("d", 86400), ("h", 3600), ("m", 60)) if seconds >= 2 * size), ("s", 1)
    )
    return f"{seconds // size}{unit}"
