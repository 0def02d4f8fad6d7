"""Records what a reconcile did, in the log and as Kubernetes Events."""

import logging
import secrets
from collections.abc import Iterable
from datetime import datetime

from epd_operator.kube.api import FAILURES, Api, describe
from epd_operator.kube.objects import reference_to, timestamp
from epd_operator.render import Object
from epd_operator.render.names import MANAGER

_LONGEST_MESSAGE = 1024
_WARNINGS = {("Valid", "False"), ("Degraded", "True"), ("TransfersVerified", "False")}
_MILESTONES = {"Downloading", "Paused", "Waking"}

log = logging.getLogger(__name__)


class EventRecorder:
    """Collects the Events of one reconcile, and sends them at its end."""

    def __init__(self, cluster: Object) -> None:
        self._cluster = cluster
        self._unsent: list[tuple[str, str, str]] = []

    def add(self, reason: str, message: str, *, is_bad: bool = False) -> None:
        metadata = self._cluster["metadata"]
        level = logging.WARNING if is_bad else logging.INFO
        log.log(level, "%s/%s: %s: %s", metadata["namespace"], metadata["name"], reason, message)
        self._unsent.append(("Warning" if is_bad else "Normal", reason, message[:_LONGEST_MESSAGE]))

    def add_changes(self, before: Iterable[Object], after: Iterable[Object]) -> None:
        """Add an Event for each change of a condition that a person would want to find later."""
        earlier = {old["type"]: old for old in before}
        recorded = set()
        for new in after:
            old, state = earlier.get(new["type"], {}), (new["type"], new["status"])
            has_recovered = state == ("TransfersVerified", "True") and old.get("status") == "False"
            is_notable = (
                state in _WARNINGS or state == ("Ready", "True") or has_recovered or new["reason"] in _MILESTONES
            )
            has_changed = (old.get("status"), old.get("reason")) != (new["status"], new["reason"])
            if is_notable and has_changed and new["reason"] not in recorded:
                self.add(new["reason"], new["message"], is_bad=state in _WARNINGS)
                recorded.add(new["reason"])

    async def send(self, api: Api, now: datetime) -> None:
        """Create the Events. A failure is only logged, since a lost Event is not worth another reconcile."""
        subject, when = reference_to(self._cluster), timestamp(now)
        metadata = subject.pop("metadata")
        for kind, reason, message in self._unsent:
            event = {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": f"{metadata['name']}.{secrets.token_hex(8)}", "namespace": metadata["namespace"]},
                "involvedObject": subject | metadata,
                "source": {"component": MANAGER},
                "type": kind,
                "reason": reason,
                "message": message,
                "count": 1,
                "firstTimestamp": when,
                "lastTimestamp": when,
            }
            try:
                await api.create(event)
            except FAILURES as failure:
                log.warning("cannot record an Event: %s", describe(failure))
                return
