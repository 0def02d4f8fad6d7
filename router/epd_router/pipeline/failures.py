"""What has failed during one request, and what is therefore left to try."""

import logging

from epd_connector.contracts.router_config import ROLE_OF, Stage
from epd_router.engine_client.engine import Engine
from epd_router.errors import ASLEEP, ApiError, EngineFailure
from epd_router.state.endpoints import EndpointRegistry
from epd_router.telemetry.metrics import Metrics

# If it is the request that breaks engines, it must not get to visit the whole pool.
PODS_TRIED = 2
PAGES_LOST = "pages_lost"
"""Held against a prefill engine when decode fails on pages that it cannot do without."""
ITEM_LOST = "item_lost"

log = logging.getLogger(__name__)


class Failures:
    def __init__(self, metrics: Metrics, endpoints: EndpointRegistry, model: str | None = None) -> None:
        self._metrics, self._roster, self._model = metrics, endpoints, model
        self._failed: dict[Engine, EngineFailure] = {}
        self._doubted: Engine | None = None

    def add(self, engine: Engine, failure: EngineFailure) -> None:
        if failure.reason == ASLEEP:  # no call was made, and the pod has left the roster
            return
        log.warning("%s pod %s failed a call: %s", engine.role, engine.name, failure.reason)
        self._metrics.engine_failures.labels(engine.role, failure.reason).inc()
        if engine.role == "decode":
            # So it was not prefill's fault, and prefill may be the only engine left to answer.
            self._failed = {one: earlier for one, earlier in self._failed.items() if earlier.reason != PAGES_LOST}
        self._failed[engine] = EngineFailure(failure.reason, failure.answer)  # a traceback would keep the body alive

    @property
    def has_had_a_try(self) -> bool:
        """Whether an engine failed it for another reason than that its pod was going."""
        failed = self._failed.items()
        return any(self._used_a_try(engine, failure) or self._roster.has(engine) for engine, failure in failed)

    def twins(self, engine: Engine) -> list[Engine]:
        """The engines of other pods that could still take its place."""
        kind = engine.role, engine.fingerprint
        others = (one for one in self._candidates() if one.name != engine.name and not self.rules_out(one))
        return [one for one in others if (one.role, one.fingerprint) == kind]

    def add_lost_pages(self, prefill: Engine, decode: Engine) -> None:
        """Decode answers alike for a failed read and for its own fault, so a second decode pod gets a turn first."""
        if self._doubted is None and self.twins(decode):
            log.warning("decode pod %s failed a call, or could not read from %s", decode.name, prefill.name)
            self._doubted = decode
        else:
            self.add(prefill, EngineFailure(PAGES_LOST))

    def rules_out(self, engine: Engine) -> bool:
        """The data ranks of a pod fail together."""
        if not self._failed:
            return False
        reached = [one for one, failure in self._failed.items() if self._used_a_try(one, failure)]
        has_failed = any(one.name == engine.name for one in self._failed)
        return has_failed or sum(one.role == engine.role for one in reached) >= PODS_TRIED

    def _used_a_try(self, engine: Engine, failure: EngineFailure) -> bool:
        """A pod that is being stopped aborts whatever it is sent."""
        return failure.reason != "unreachable" and (failure.reason != "aborted" or self._roster.has(engine))

    def remaining(self) -> list[Engine]:
        engines = self._candidates()
        left = [engine for engine in engines if not self.rules_out(engine)] if self._failed else engines
        if self._doubted and self.twins(self._doubted):
            return [engine for engine in left if engine.name != self._doubted.name]
        return left

    def _candidates(self) -> list[Engine]:
        """Return the engines that serve the request's model, or all if none does, so that one of them can say so.

        Encoders are not told the model's name.
        """
        engines, model = self._roster.engines(), self._model
        serving = [one for one in engines if one.role == "encoder" or one.description.serves(model)]
        if len(serving) == len(engines):
            return engines
        is_served = any(one.role != "encoder" and one.description.serves(model) for one in self._roster.every_engine())
        return serving if is_served else engines

    def reason(self, stage: Stage) -> str:
        """Why the stage has no engine left."""
        reasons = [failure.reason for engine, failure in self._failed.items() if engine.role == ROLE_OF[stage]]
        return reasons[-1] if reasons else "no_pod"

    def no_fallback(self, stage: Stage) -> ApiError:
        return self._asleep() or unavailable(stage, self.reason(stage))

    def no_engine(self) -> ApiError:
        """When nothing is left that could answer, an engine's own error says more than the router can."""
        if asleep := self._asleep():
            return asleep
        answers = [one.answer for engine, one in self._failed.items() if one.answer and engine.role != "encoder"]
        return answers[-1] if answers else ApiError.of(503, f"No engine can answer ({self.reason('decode')})")

    def _asleep(self) -> ApiError | None:
        if self._roster.is_sleeping and not self.has_had_a_try:
            return ApiError.of(503, "The cluster is asleep, or still waking (spec.state)")
        return None


def unavailable(stage: Stage, reason: str) -> ApiError:
    return ApiError.of(503, f"The {stage} stage is unavailable ({reason}), and router.fallback.{stage} is false")
