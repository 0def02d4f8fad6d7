"""Picks the engines for a request's next attempt, from those that its failures have left."""

from collections.abc import Iterator, Sequence

from epd_connector.contracts.router_config import Stage
from epd_router.api.parts import Part
from epd_router.api.request import InferenceRequest
from epd_router.cluster import Cluster
from epd_router.engine_client.engine import Engine
from epd_router.flowcontrol.queue import FOR_A_DESCRIPTION, Hold, hold_for
from epd_router.pipeline.dry_run import is_plainly_refused
from epd_router.pipeline.failures import Failures
from epd_router.scheduling import prefixes
from epd_router.scheduling.lineups import Lineup, forbidden, lineups
from epd_router.state.encodings import Media

_WHOLE: frozenset[Stage] = frozenset({"decode"})
_WITHOUT_MEDIA: frozenset[Stage] = frozenset({"prefill", "decode"})
_WITH_MEDIA: frozenset[Stage] = frozenset({"encode", "prefill", "decode"})


class Chooser:
    def __init__(self, cluster: Cluster, prompt: InferenceRequest, media: Media, failures: Failures) -> None:
        self._cluster, self._prompt, self._media, self._failures = cluster, prompt, media, failures
        self._wanted = _wanted_stages(prompt)
        self._marks: list[int] | None = None

    def choose(self) -> Lineup | Hold:
        cluster = self._cluster
        fallback = cluster.config.fallback
        choices = lineups(self._failures.remaining(), self._wanted, cluster.load, self._choose_reader)
        if cluster.endpoints.is_joining and not (choices and self._is_ideal(choices[0])):
            return FOR_A_DESCRIPTION
        for lineup in choices:
            if not (lineup.missing and forbidden(lineup, fallback)):
                if self._wanted != _WHOLE and is_plainly_refused(self._prompt, lineup.server):
                    self.keep_whole()
                    return self.choose()
                cluster.load.next_turn()
                if self._marks and cluster.prefixes.note(self._marks, lineup.reader):
                    cluster.metrics.hits["prefill"].inc()
                return lineup
        if hold := hold_for(cluster, self._failures, self._wanted, fallback):
            return hold
        if choices and (stage := forbidden(choices[0], fallback)):
            raise self._failures.no_fallback(stage)
        raise self._failures.no_engine() if fallback.decode else self._failures.no_fallback("decode")

    def keep_whole(self) -> None:
        """Send the request to one engine from now on."""
        self._wanted = _WHOLE

    def must_replace(self, *engines: Engine | None) -> bool:
        """A pod that has begun to terminate still serves for a moment, which beats refusing the request."""
        cluster = self._cluster
        if not (gone := [engine.name for engine in engines if engine and not cluster.endpoints.has(engine)]):
            return False
        if not cluster.endpoints.asleep.isdisjoint(gone):
            return True
        choices = lineups(self._failures.remaining(), self._wanted, cluster.load, cluster.load.lightest)
        return any(not forbidden(lineup, cluster.config.fallback) for lineup in choices)

    def _is_ideal(self, lineup: Lineup) -> bool:
        return not lineup.missing and lineup.server.description.serves(self._prompt.model)

    def _choose_reader(self, engines: Sequence[Engine]) -> Engine | None:
        if len(engines) > 1 and self._marks is None and self._prompt.generates:
            seed = self._prompt.strings.start_of(repr(self._prompt.fields.get("cache_salt")), prefixes.SHORTEST)
            self._marks = prefixes.marks_of(self._texts(), seed)
        return self._cluster.prefixes.choose(engines, self._marks or ())

    def _texts(self) -> Iterator[bytes]:
        for content in self._prompt.contents():
            if isinstance(content, Part):
                yield self._media.id_of(content).encode().ljust(prefixes.SHORTEST)  # an item is many tokens
            elif isinstance(content, str):
                yield self._prompt.strings.start_of(content, prefixes.LONGEST)[:-1]


def _wanted_stages(prompt: InferenceRequest) -> frozenset[Stage]:
    """Those that the request can be split into."""
    if not prompt.generates or prompt.needs_one_engine:
        return _WHOLE
    return _WITH_MEDIA if prompt.parts else _WITHOUT_MEDIA
