"""Finds a running EPDCluster for a command, or ends the command with the reason."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from epd_operator.api.cluster import KIND
from epd_operator.api.metadata import NAME_PATTERN, NAME_RULE
from epd_operator.cli.terminal import BAD_CALL, BAD_RESOURCE, fail
from epd_operator.kube.api import FAILURES, Api, NoCredentials, describe
from epd_operator.render import Object

Related = Callable[[Api, Object], Awaitable[list[Object]]]


def check_names(name: str, namespace: str | None) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        fail(BAD_CALL, f"NAME must be {NAME_RULE}, not {name!r}")
    if namespace and not re.fullmatch("[-a-z0-9]+", namespace):
        fail(BAD_CALL, f"--namespace must be lower-case letters, digits and dashes, not {namespace!r}")


def look_up(name: str, namespace: str | None, context: str | None, related: Related) -> tuple[Object, list[Object]]:
    """The resource, and what `related` finds for it."""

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
