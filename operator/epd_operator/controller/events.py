"""kopf's whole part: it watches clusters and their children, and says which cluster to look at.

Only `on.event` handlers are used. The other kinds keep state on the objects, and some add a finalizer.
"""

from collections.abc import Callable
from typing import Any, cast

import kopf

from epd_operator.controller.api import RESOURCES, Api
from epd_operator.controller.queue import Key
from epd_operator.render.names import CLUSTER_LABEL, MANAGER
from epd_operator.spec import KIND

HEALTH_PORT = 8080

# Watching Secrets would need the right to list every one of them.
_WATCHED_CHILDREN = [resource for kind, resource in RESOURCES.items() if kind not in {KIND, "Secret"}]


async def watch(api: Api, notify: Callable[[Key], None], health_address: str | None) -> None:
    """Returns on SIGTERM or SIGINT."""

    async def on_cluster(body: kopf.Body, **_: Any) -> None:
        notify(Key(body["metadata"]["namespace"], body["metadata"]["name"]))

    async def on_child(body: kopf.Body, **_: Any) -> None:
        if cluster := body["metadata"].get("labels", {}).get(CLUSTER_LABEL):
            notify(Key(body["metadata"]["namespace"], cluster))

    async def log_in(**_: Any) -> kopf.ConnectionInfo:
        return await _connection(api.configuration)

    registry, settings = kopf.OperatorRegistry(), _settings()
    kopf.on.login(registry=registry)(log_in)
    kopf.on.event(*RESOURCES[KIND], id="cluster", registry=registry)(on_cluster)
    for resource in _WATCHED_CHILDREN:
        kopf.on.event(*resource, id=resource.plural, registry=registry)(on_child)
        settings.watching.label_selectors[resource] = CLUSTER_LABEL
    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=True,
        standalone=True,
        identity=cast(Any, MANAGER),  # kopf's default asks for the user's name, and the UID may have none
        liveness_endpoint=_health_url(health_address) if health_address else None,
    )


def _health_url(address: str) -> str:
    host = f"[{address}]" if ":" in address else address
    return f"http://{host}:{HEALTH_PORT}/healthz"


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.posting.enabled = False
    settings.networking.connect_timeout = 10
    return settings


async def _connection(configuration: Any) -> kopf.ConnectionInfo:
    """The controller's own credentials. kopf asks again when they are refused, and so gets a rotated token."""
    scheme, _, token = (await configuration.get_api_key_with_prefix("BearerToken") or "").rpartition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
    )
