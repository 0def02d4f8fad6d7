"""This module works out the values for the router's template, with the router's own configuration."""

from epd_connector.contracts.keys import KEY_VARIABLE
from epd_connector.contracts.labels import KEY_ID_ANNOTATION, PROTOCOL, PROTOCOL_LABEL
from epd_operator.api.cluster import EPDCluster
from epd_operator.plan import pod_layout
from epd_operator.plan.pod_layout import API_KEYS_FILE, API_KEYS_FOLDER
from epd_operator.plan.pod_resources import resources
from epd_operator.plan.ports import HTTP_PORT, METRICS_PORT, router_metrics_port
from epd_operator.plan.stopping import router_stopping
from epd_operator.plan.topology import shared_storage
from epd_operator.render.environment import compact_json, environment, from_pod, from_secret
from epd_operator.render.key import key_ref
from epd_operator.render.names import Names
from epd_operator.render.templating import Object

_KEYRING_FOLDER = "/epd/keyring"


def router_values(cluster: EPDCluster, key_id: str | None) -> dict[str, object]:
    router, names = cluster.spec.router, Names.of(cluster)
    storage = pod_layout.router_storage(cluster.spec, names.api_key_secret)
    config = _config(cluster)
    held = [role for role, pool in cluster.spec.pools.items() if pool.autoscaling and not pool.autoscaling.min_replicas]
    if held and cluster.spec.state == "Running":  # otherwise no pool would start for the request
        config["held_for"] = held
    if key_id:
        config["keyring_folder"] = _KEYRING_FOLDER
        storage["volumes"].append({"name": "keyring", "secret": {"secretName": names.keyring}})
        storage["mounts"].append({"name": "keyring", "mountPath": _KEYRING_FOLDER, "readOnly": True})
    variables: dict[str, str | Object] = {
        KEY_VARIABLE: from_secret(key_ref(cluster, key_id)),
        "EPD_NAMESPACE": from_pod("metadata.namespace"),
        "EPD_ROUTER_CONFIG": compact_json(config),
    }
    return {
        "role": "router",
        "labels": names.labels("router") | {PROTOCOL_LABEL: str(PROTOCOL)},
        "annotations": {KEY_ID_ANNOTATION: key_id} if key_id else {},
        "replicas": 0 if cluster.spec.state == "Suspended" else router.replicas,
        "env": environment(variables, router.env),
        "metrics_port": router_metrics_port(cluster.spec),
        "service_metrics_port": METRICS_PORT,
        "resources": resources(cluster.spec, "router"),
        "stopping": router_stopping(cluster.spec),
        **storage,
    }


def _config(cluster: EPDCluster) -> Object:
    spec = cluster.spec
    timed = spec.kv_cache if spec.kv_cache.connector == "bundled" else spec.encoder_cache  # NIXL has no such timeout
    return {
        "cluster": cluster.metadata.name,
        "roles": list(spec.pools),
        "protocol": PROTOCOL,
        "engine_port": HTTP_PORT,
        "metrics_port": router_metrics_port(spec),
        "control_timeout": timed.control_timeout,
        "encoder_buffer_size": spec.encoder_cache.buffer_size,
        "api_keys_file": None if spec.router.auth == "none" else f"{API_KEYS_FOLDER}/{API_KEYS_FILE}",
        "cross_encoder_cache": spec.encoder_cache.cross_encoder_cache.enabled,
        "shared_storage": shared_storage(spec) is not None,
        "fallback": spec.router.fallback.model_dump(),
        "limits": spec.router.limits.model_dump(),
        "media": spec.router.media.model_dump(),
    }
