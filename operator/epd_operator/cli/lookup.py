"""This module fetches a running EPDCluster from the API server, or ends the command with the reason."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_operator.api.cluster import KIND
from epd_operator.api.metadata import NAME_PATTERN, NAME_RULE
from epd_operator.cli.output import BAD_CALL, BAD_RESOURCE, fail
from epd_operator.kube.api import FAILURES, Api, ApiError, NoCredentials, describe
from epd_operator.render import Object

Related = Callable[[Api, Object], Awaitable[list[Object]]]


def check_names(name: str, namespace: str | None) -> None:
    """End the command unless both are Kubernetes names."""
    if not re.fullmatch(NAME_PATTERN, name):
        fail(BAD_CALL, f"NAME must be {NAME_RULE}, not {name!r}")
    if namespace and not re.fullmatch("[-a-z0-9]+", namespace):
        fail(BAD_CALL, f"--namespace must be lower-case letters, digits and dashes, not {namespace!r}")


def look_up(name: str, namespace: str | None, context: str | None, related: Related) -> tuple[Object, list[Object]]:
    """Return the resource, and what `related` finds for it."""

    async def fetch() -> tuple[str, Object | None, list[Object]]:
        async with aclosing(await Api.connect(context)) as api:
            cluster = await api.get(KIND, place := namespace or api.namespace, name)
            return place, cluster, await related(api, cluster) if cluster else []

    check_names(name, namespace)
    try:
        place, cluster, others = asyncio.run(fetch())
    except NoCredentials as error:
        fail(BAD_CALL, str(error))
    except FAILURES as failure:
        fail(BAD_CALL, f"cannot ask the API server: {describe(failure)}")
    if cluster is None:
        fail(BAD_RESOURCE, f"the namespace {place} has no {KIND} {name}")
    return cluster, others


async def events_of(api: Api, cluster: Object) -> list[Object]:
    events: list[Object] = []
    with suppress(ApiError):  # the caller may have no right to them
        about = f"involvedObject.uid={cluster['metadata']['uid']}"
        events = json.loads(await api.list("Event", cluster["metadata"]["namespace"], fields=about))["items"]
    return events


async def pods_of(api: Api, cluster: Object) -> list[Object]:
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    pods: list[Object] = json.loads(await api.list("Pod", namespace, labels=f"{CLUSTER_LABEL}={name}"))["items"]
    return pods
