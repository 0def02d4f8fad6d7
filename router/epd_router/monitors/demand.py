"""What the operator is told of this router's work."""

from collections import Counter

from epd_connector.contracts.router_api import Demand
from epd_router.cluster import Cluster


def demand_of(cluster: Cluster) -> Demand:
    """A request has its place on a pod before its call does, and a canary or a call being abandoned has no place."""
    placed: Counter[str] = Counter()
    for engine, count in cluster.load.counts.items():
        placed[engine.name] += count
    called = Counter(engine.name for engine in cluster.client.busy.values())
    return Demand({role: cluster.work.of(role) for role in sorted(cluster.config.roles)}, dict(placed | called))
