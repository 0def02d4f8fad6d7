"""Pools that are sized to `spec.slo`, from the routers' work and speeds."""

import random

import pytest
from msgspec.structs import replace

from epd_connector.contracts.labels import ROLES
from epd_connector.contracts.work import Speeds, Timings, Workload
from epd_operator.api.cluster import Spec
from epd_operator.controller.autoscaling.cluster import ClusterPlanner
from epd_operator.controller.autoscaling.planner import PoolState
from epd_operator.controller.observe.routers import DemandReport

SPEEDS = Speeds(call=4, media=0.025, encode=0.01, prefill=0.02, step=6, context=5e-5, kv=0.01, embeddings=0.003)
AUTO = {"autoscaling": {"maxReplicas": 40}}
# In seconds of an engine: 0.01 and 0.01; 0.15, 0.3 and 0.06; 0.002 and 0.3.
CHAT = Workload(1, 0, 0, 500, 500**2, 200, 200_000)
DOCUMENT = Workload(1, 0, 15_000, 15_000, 15_000**2, 100, 1_200_000)
ESSAY = Workload(1, 0, 0, 100, 100**2, 3000, 6_000_000)
SENT = replace(DOCUMENT, kv=15_000, embeddings=15_000)
"""It holds a link for 0.15 s with its KV cache, and for 0.045 s with its embeddings."""
MINUTE = 60


class Cluster:
    """Asks for a decision every 5 s. A new pod is ready after `startup`."""

    def __init__(self, startup=180, speeds=SPEEDS, kv_tokens=400_000, **spec):
        fields = {"model": {"name": "m"}, "slo": {"ttft": "2s", "tpot": "30ms"}, **dict.fromkeys(ROLES, AUTO), **spec}
        self.spec = Spec.model_validate({name: value for name, value in fields.items() if value is not None})
        self.pods = {role: [0] * (pool.replicas or 1) for role, pool in self.spec.pools.items()}
        self.timings = Timings(dict.fromkeys(ROLES, speeds), kv_tokens, 1024, 1)
        self.planner, self.total, self.now, self.startup = ClusterPlanner(), Workload(), 1000, startup
        self.changes, self.reasons = [], {}

    def gets(self, request, rate, seconds, is_complete=True):
        for _ in range(seconds // 5):
            self.now += 5
            self.total = self.total.plus(request, 5 * (now_rate := rate(self.now) if callable(rate) else rate))
            in_flight = dict.fromkeys(ROLES[not request.encode :], now_rate)
            report = DemandReport(in_flight, {}, is_complete, self.now, self.total, self.timings)
            states = {
                role: PoolState(len(pods), sum(at <= self.now for at in pods), self.startup)
                for role, pods in self.pods.items()
            }
            for role, (count, reason) in self.planner.decide(self.spec, states, report, self.now).items():
                self.reasons[role] = reason
                self.changes += [(role, count - len(self.pods[role]))] * (count != len(self.pods[role]))
                self.pods[role] = (self.pods[role] + [self.now + self.startup] * count)[:count]
        return tuple(map(len, self.pods.values()))


def test_each_pool_grows_by_its_own_work_and_shrinks_when_the_mix_changes():
    cluster = Cluster()
    assert cluster.gets(DOCUMENT, 20, 40 * MINUTE) == (4, 7, 3)
    assert "20.0 requests a second keep 6.0 engines busy" in cluster.reasons["prefill"]
    assert cluster.gets(ESSAY, 20, 40 * MINUTE) == (1, 1, 11)
    assert cluster.gets(CHAT, 0, 40 * MINUTE) == (1, 1, 1)
    assert "minReplicas keeps the rest" in cluster.reasons["decode"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"slo": {"tpot": "12ms"}}, "slo.tpot"),
        ({"kv_tokens": 100_000}, "the KV cache"),
        ({"speeds": replace(SPEEDS, context=1e-4)}, "slo.tpot"),
        ({"startup": 600}, "a pod's start"),
    ],
)
def test_a_tighter_target_or_a_lesser_engine_takes_more_pods(changes, named):
    cluster = Cluster(**changes)
    assert cluster.gets(ESSAY, 20, 60 * MINUTE)[2] > Cluster().gets(ESSAY, 20, 60 * MINUTE)[2]
    assert named in cluster.reasons["decode"]


def test_a_target_that_no_number_of_pods_meets_adds_none():
    cluster = Cluster(slo={"tpot": "1ms"})
    assert cluster.gets(CHAT, 5, 20 * MINUTE) == (1, 1, 1)
    assert "slo.tpot is out of reach, as one step takes 6ms" in cluster.reasons["decode"]


def test_work_that_a_pool_cannot_take_counts_for_the_next():
    assert Cluster(encoder=None, prefill=None).gets(DOCUMENT, 20, 40 * MINUTE) == (16,)
    capped = Cluster(encoder={"replicas": 1}, prefill={"autoscaling": {"maxReplicas": 4}})
    assert capped.gets(DOCUMENT, 20, 40 * MINUTE) == (1, 4, 10)
    assert "maxReplicas allows no more" in capped.reasons["prefill"]


def test_decode_has_enough_links_for_the_kv_cache_of_long_prompts():
    cluster = Cluster()
    assert cluster.gets(SENT, 20, 40 * MINUTE) == (4, 7, 6)
    assert "room for the network" in cluster.reasons["decode"]
    assert Cluster(prefill=None).gets(SENT, 20, 40 * MINUTE) == Cluster(prefill=None).gets(DOCUMENT, 20, 40 * MINUTE)


@pytest.mark.parametrize(
    ("slow", "split", "sizes"),
    [
        ({"kv": 0.04}, "always", (4, 22, 22)),
        ({"embeddings": 0.03}, "always", (17, 17, 6)),
        ({"kv": 1.0}, "auto", (4, 7, 12)),
        ({"embeddings": 1.0}, "auto", (4, 11, 6)),
    ],
)
def test_a_slow_network_takes_more_links_unless_the_next_pool_may_do_the_work(slow, split, sizes):
    assert Cluster(speeds=replace(SPEEDS, **slow), router={"split": split}).gets(SENT, 20, 40 * MINUTE) == sizes


def test_decode_needs_no_more_links_than_prefill_can_fill():
    cluster = Cluster(speeds=replace(SPEEDS, kv=0.04), prefill={"replicas": 2}, router={"split": "always"})
    assert cluster.gets(SENT, 20, 40 * MINUTE) == (4, 2, 4)


def test_prefill_engines_that_respond_for_a_full_decode_pool_need_no_links():
    assert Cluster(decode={"replicas": 2}).gets(SENT, 20, 40 * MINUTE) == (4, 9, 2)


def test_what_a_pool_has_cached_must_still_be_sent():
    cached = replace(SENT, encode=0, prefill=300, prefill_squared=300**2)
    assert Cluster().gets(cached, 20, 40 * MINUTE) == (2, 6, 6)


@pytest.mark.parametrize(
    "bound",
    [{"encoderCache": {"connector": "mooncake"}, "prefill": None}, {"kvCache": {"offload": {"memory": "8Gi"}}}],
)
def test_a_pool_that_the_router_never_skips_grows_for_its_links(bound):
    speeds = replace(SPEEDS, kv=0.04) if "kvCache" in bound else replace(SPEEDS, embeddings=0.03)
    auto, always = (Cluster(speeds=speeds, router={"split": split}, **bound) for split in ("auto", "always"))
    assert auto.gets(SENT, 20, 40 * MINUTE) == always.gets(SENT, 20, 40 * MINUTE)


def test_only_a_lasting_change_of_the_links_learned_speed_moves_decode():
    cluster = Cluster(router={"split": "always"})

    def learns(kv, minutes):
        for _ in range(2 * minutes):
            speeds = dict.fromkeys(ROLES, replace(SPEEDS, kv=kv))
            cluster.timings = replace(cluster.timings, speeds=speeds, calls=cluster.timings.calls + 1)
            sizes = cluster.gets(SENT, 20, MINUTE // 2)
        return sizes[2]

    assert [learns(0.01, 240), learns(0.02, 8), learns(0.02, 120)] == [6, 6, 10]


def test_a_pool_with_a_target_in_flight_keeps_its_own_rule():
    cluster = Cluster(decode={"autoscaling": {"maxReplicas": 9, "targetInFlight": 4}})
    assert cluster.gets(DOCUMENT, 20, 40 * MINUTE) == (4, 7, 5)
    assert cluster.reasons["decode"].startswith("20 in flight")
    assert Cluster(slo={}).gets(CHAT, 100, 40 * MINUTE) == (1, 4, 4)


def test_a_steady_rise_is_met_by_pods_that_were_started_before_it():
    cluster = Cluster()
    cluster.gets(DOCUMENT, 20, 40 * MINUTE)
    start = cluster.now
    rising = cluster.gets(DOCUMENT, lambda now: 20 + (now - start) / 30, 5 * MINUTE)
    assert rising[1] > Cluster().gets(DOCUMENT, 30, 60 * MINUTE)[1]


@pytest.mark.parametrize("seed", range(3))
def test_chance_alone_changes_nothing_for_long(seed):
    generator, cluster = random.Random(seed), Cluster()
    mean = 5 + 7 * seed

    def by_chance(_):
        return generator.gauss(mean, (mean / 5) ** 0.5)

    cluster.gets(DOCUMENT, by_chance, 40 * MINUTE)
    cluster.changes.clear()
    cluster.gets(DOCUMENT, by_chance, 120 * MINUTE)
    assert len(cluster.changes) <= 2


@pytest.mark.parametrize(("rate", "at_once"), [(20.5, 7), (23.5, 8)])
def test_a_pool_that_has_just_shrunk_grows_at_once_only_for_a_clear_rise(rate, at_once):
    cluster = Cluster()
    cluster.gets(DOCUMENT, 23.5, 40 * MINUTE)
    while cluster.gets(DOCUMENT, 17, 5)[1] > 7:
        pass
    start = cluster.now
    assert cluster.gets(DOCUMENT, lambda now: min(rate, 17 + (now - start) / 120), 12 * MINUTE)[1] == at_once
    assert cluster.gets(DOCUMENT, rate, 10 * MINUTE)[1] > 7


def test_the_budget_is_shared_by_need_and_moves_with_it_without_flapping():
    cluster = Cluster(maxAccelerators=12, decode=AUTO | {"parallelism": {"tensor": 2}})
    assert cluster.gets(DOCUMENT, 30, 40 * MINUTE) == (3, 5, 2)
    assert "spec.maxAccelerators allows no more" in cluster.reasons["prefill"]
    assert cluster.gets(ESSAY, 20, 40 * MINUTE) == (1, 1, 5)
    cluster.changes.clear()
    assert (cluster.gets(ESSAY, 20, 40 * MINUTE), cluster.changes) == ((1, 1, 5), [])


def test_late_requests_on_pods_that_should_be_enough_add_more():
    cluster = Cluster()
    enough = sum(cluster.gets(DOCUMENT, 20, 40 * MINUTE))
    assert (more := sum(cluster.gets(replace(DOCUMENT, late=0.5), 20, 2 * MINUTE))) > enough
    assert "as requests were late" in cluster.reasons["prefill"]
    assert sum(cluster.gets(DOCUMENT, 20, 300 * MINUTE)) <= more
    assert "late" not in cluster.reasons["prefill"]


def test_nothing_shrinks_while_a_router_is_silent():
    cluster = Cluster()
    grown = cluster.gets(DOCUMENT, 20, 40 * MINUTE)
    assert cluster.gets(DOCUMENT, 0, 60 * MINUTE, is_complete=False) == grown


def test_idle_pools_go_to_zero_and_a_request_starts_them_before_any_speed_is_known():
    cluster = Cluster(**{role: {"autoscaling": {"minReplicas": 0, "maxReplicas": 4}} for role in ROLES})
    cluster.timings = None
    assert cluster.gets(CHAT, 0, 10 * MINUTE) == (0, 0, 0)
    assert cluster.gets(CHAT, 1, 5) == (0, 1, 1)


def test_a_budget_needs_autoscaling_and_room_for_the_smallest_pools(errors):
    assert "no pool has" in errors(maxAccelerators=8)["spec.maxAccelerators"]
    pools = {"prefill": {"replicas": 2, "parallelism": {"tensor": 2}}, "decode": AUTO}
    assert "4 for prefill + 1 for decode" in errors(maxAccelerators=4, **pools)["spec.maxAccelerators"]
    assert not errors(maxAccelerators=5, **pools)


def test_a_pod_that_can_never_fit_the_budget_takes_nothing_from_another_pool():
    cluster = Cluster(maxAccelerators=15, encoder=None, decode=AUTO | {"parallelism": {"tensor": 8}})
    assert cluster.gets(DOCUMENT.plus(ESSAY), 20, 40 * MINUTE) == (7, 1)


def test_without_a_learned_speed_pools_go_by_their_work_in_flight():
    cluster = Cluster(encoder=None, prefill=None)
    cluster.timings = None
    assert cluster.gets(CHAT, 250, 40 * MINUTE) == (8,)


def test_requests_that_go_whole_to_one_engine_count_for_decode_alone():
    encoder, prefill, decode = Cluster().gets(Workload(requests=1, unsplit=10), 16, 40 * MINUTE)
    assert (encoder, prefill, decode > 5) == (1, 1, True)


@pytest.mark.parametrize("router", [{"split": "always"}, {"fallback": {"prefill": False}}])
def test_no_pool_grows_for_work_that_the_router_may_not_give_it(router):
    assert Cluster(prefill={"replicas": 1}, router=router).gets(DOCUMENT, 20, 40 * MINUTE) == (4, 1, 3)


def test_one_burst_after_the_operators_start_does_not_size_the_pools():
    cluster = Cluster()
    cluster.gets(DOCUMENT, 1, 5)
    assert cluster.gets(DOCUMENT, 50, 5) == (1, 1, 1)


def test_pools_keep_their_size_while_the_cluster_sleeps():
    cluster = Cluster()
    cluster.gets(DOCUMENT, 100, MINUTE)
    states = {role: PoolState(4, 4, 180) for role in ROLES}
    for now in range(cluster.now, cluster.now + 30 * MINUTE, 10):
        assert {
            each.replicas for each in cluster.planner.decide(cluster.spec, states, DemandReport(), now).values()
        } == {4}
