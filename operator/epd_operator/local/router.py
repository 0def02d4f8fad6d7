"""This module adapts the router to this machine's loopback address."""

import json

from epd_connector.contracts.router_config import CONFIG_VARIABLE
from epd_operator.api.cluster import EPDCluster
from epd_operator.api.pod_merge import Template


def on_loopback(cluster: EPDCluster) -> EPDCluster:
    """Return the cluster without a generated API key, as no other machine can reach its router."""
    if not cluster.spec.router.generates_api_key:
        return cluster
    template = _without_api_keys(cluster.spec.router.pod_template)
    router = cluster.spec.router.model_copy(update={"auth": "none", "pod_template": template})
    return cluster.model_copy(update={"spec": cluster.spec.model_copy(update={"router": router})})


def _without_api_keys(template: Template) -> Template:
    """Empty the volume `api-keys` in a template that tunes it, which would otherwise be left with half of it."""
    if not (volumes := (template.get("spec") or {}).get("volumes")):
        return template
    emptied = [{"name": "api-keys", "emptyDir": {}} if each["name"] == "api-keys" else each for each in volumes]
    return template | {"spec": template["spec"] | {"volumes": emptied}}


def without_metrics_port(variables: dict[str, str]) -> dict[str, str]:
    """Remove the router's second port, which the routers of all runs would want on one address. /metrics stays."""
    if CONFIG_VARIABLE not in variables:
        return variables
    return variables | {CONFIG_VARIABLE: json.dumps(json.loads(variables[CONFIG_VARIABLE]) | {"metrics_port": None})}
