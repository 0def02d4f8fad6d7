"""This module runs a container's startup, readiness and liveness probes."""

import asyncio
from dataclasses import dataclass

import aiohttp

from epd_operator.local.objects import CannotRun, Manifest

_EAGER_PERIOD = 0.1


@dataclass(frozen=True)
class Probe:
    """A probe is an `httpGet` with its period, timeout and failure threshold."""

    url: str
    period: float
    timeout: float
    failures: int

    async def passes(self) -> bool:
        try:
            async with aiohttp.request(
                "GET", self.url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=self.timeout)
            ) as response:
                return 200 <= response.status < 400
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def until_passing(self) -> None:
        """Wait until the probe passes. It asks more often than the period, because someone is watching a terminal."""
        while not await self.passes():  # noqa: ASYNC110 (another process has no event to wait on)
            await asyncio.sleep(_EAGER_PERIOD)

    async def until_failing(self) -> None:
        in_a_row = 0
        while in_a_row < self.failures:
            await asyncio.sleep(self.period)
            in_a_row = 0 if await self.passes() else in_a_row + 1


def read_probe(container: Manifest, kind: str, host: str, port: int | None) -> Probe | None:
    """Return a container's probe. `port` replaces its own, for the container that listens in the Service's place."""
    probe = container.get(kind)
    if probe is None:
        return None
    if "httpGet" not in probe:
        raise CannotRun(f"the {kind} of the container {container['name']} must be an httpGet outside a cluster")
    request = probe["httpGet"]
    named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports", [])}
    return Probe(
        url=f"http://{host}:{port or named.get(request['port'], request['port'])}{request.get('path', '/')}",
        period=probe.get("periodSeconds", 10),
        timeout=probe.get("timeoutSeconds", 1),
        failures=probe.get("failureThreshold", 3),
    )
