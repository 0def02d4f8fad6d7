"""How a router on this machine's loopback address differs from one in a cluster."""

import json

from epd_operator.spec import EPDCluster

_CONFIG = "EPD_ROUTER_CONFIG"


def on_loopback(cluster: EPDCluster) -> EPDCluster:
    """The router asks for no API key unless the resource names one, as no other machine can reach it."""
    if not cluster.spec.router.generates_api_key:
        return cluster
    router = cluster.spec.router.model_copy(update={"auth": "none"})
    return cluster.model_copy(update={"spec": cluster.spec.model_copy(update={"router": router})})


def without_metrics_port(variables: dict[str, str]) -> dict[str, str]:
    """The router gets no second port, which the routers of all runs would want on one address. /metrics stays."""
    if _CONFIG not in variables:
        return variables
    return variables | {_CONFIG: json.dumps(json.loads(variables[_CONFIG]) | {"metrics_port": None})}
