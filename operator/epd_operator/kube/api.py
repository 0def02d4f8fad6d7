"""The few calls that the controller and the commands make to the API server, on plain dictionaries."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import yaml
from aiohttp.http import HttpProcessingError
from kubernetes.aio import client, config

from epd_operator.api.cluster import GROUP, KIND, PLURAL, VERSION
from epd_operator.render import Object
from epd_operator.render.names import MANAGER
from epd_operator.render.templating import quote


class Resource(NamedTuple):
    group: str
    version: str
    plural: str

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}".removeprefix("/")


RESOURCES = {
    KIND: Resource(GROUP, VERSION, PLURAL),
    "Deployment": Resource("apps", "v1", "deployments"),
    "Service": Resource("", "v1", "services"),
    "ServiceAccount": Resource("", "v1", "serviceaccounts"),
    "Secret": Resource("", "v1", "secrets"),
    "ConfigMap": Resource("", "v1", "configmaps"),
    "Role": Resource("rbac.authorization.k8s.io", "v1", "roles"),
    "RoleBinding": Resource("rbac.authorization.k8s.io", "v1", "rolebindings"),
    "LeaderWorkerSet": Resource("leaderworkerset.x-k8s.io", "v1", "leaderworkersets"),
    "Job": Resource("batch", "v1", "jobs"),
    "NetworkPolicy": Resource("networking.k8s.io", "v1", "networkpolicies"),
    "PodDisruptionBudget": Resource("policy", "v1", "poddisruptionbudgets"),
    "Pod": Resource("", "v1", "pods"),
    "Event": Resource("", "v1", "events"),
    "Lease": Resource("coordination.k8s.io", "v1", "leases"),
}

_TIMEOUT = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_JSON, _MERGE = "application/json", "application/merge-patch+json"
# With the bare type the client encodes the body itself, with \u pairs that the server's YAML parser refuses.
_APPLY = "application/apply-patch+yaml; charset=utf-8"


class NoCredentials(Exception):
    pass


_LASTING = {HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY}


class ApiError(Exception):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_lasting(self) -> bool:
        """Whether only a person can lift it, as with a quota or an admission policy. The rest are just retried."""
        # Server-side apply answers 500 for a field that this version of Kubernetes does not know.
        is_about_a_field = "failed to create typed patch object" in str(self)
        return is_about_a_field or self.status in _LASTING


FAILURES = (ApiError, aiohttp.ClientError, HttpProcessingError, OSError, msgspec.DecodeError)
"""All that a call can raise. A timeout is an OSError."""


class Api:
    def __init__(self, configuration: Any, namespace: str) -> None:
        """`namespace` is the one that kubectl would use with these credentials."""
        self.namespace = namespace
        configuration.connection_pool_maxsize = 0  # each watch holds a connection, and the callers bound the rest
        configuration.client_session_kwargs = {"trust_env": False}  # or each call reads .netrc, in a thread
        # Python 3.13 refuses older clusters' CAs, which kubectl accepts. The chain and the host are still checked.
        configuration.disable_strict_ssl_verification = True
        self._client = client.ApiClient(configuration)

    @classmethod
    async def connect(cls, context: str | None = None) -> Self:
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ and not context:
                config.load_incluster_config(configuration)
                namespace = _OWN_NAMESPACE.read_text()  # noqa: ASYNC240 (it is in memory)
            else:
                loader = await config.load_kube_config(context=context, client_configuration=configuration)
                namespace = loader.current_context["context"].get("namespace")
                if not configuration.proxy and not proxy_bypass(urlsplit(configuration.host).netloc):
                    configuration.proxy = getproxies().get("https")
        except (config.ConfigException, OSError, yaml.YAMLError, TypeError, AttributeError, LookupError) as error:
            wanted = f"a kubeconfig with the context {context}" if context else "a usable kubeconfig"
            raise NoCredentials(f"set KUBECONFIG to {wanted}: {' '.join(str(error).split())}") from error
        return cls(configuration, namespace or "default")

    async def aclose(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", f"{_collection(kind, namespace)}/{name}")
        except ApiError as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def create(self, body: Object) -> Object:
        collection = _collection(body["kind"], body["metadata"]["namespace"])
        return await self._call("POST", f"{collection}?fieldManager={MANAGER}", body)

    async def replace(self, body: Object) -> Object:
        """Fails if the object has changed since `body` was read."""
        return await self._call("PUT", f"{_path(body)}?fieldManager={MANAGER}", body)

    async def apply(self, body: Object, *, manager: str = MANAGER, subresource: str = "") -> Object:
        url = f"{_path(body)}{subresource}?fieldManager={manager}&force=true"
        return await self._call("PATCH", url, quote(body).encode(), _APPLY)

    async def adopt(self, body: Object) -> Object:
        """Sets who manages each field, unless the object has changed since `body` was read."""
        patch = {"metadata": {field: body["metadata"][field] for field in ("resourceVersion", "managedFields")}}
        return await self._call("PATCH", _path(body), patch, _MERGE)

    async def annotate(self, live: Object, name: str, value: str | None) -> Object:
        patch = {"metadata": {"uid": live["metadata"]["uid"], "annotations": {name: value}}}
        return await self._call("PATCH", f"{_path(live)}?fieldManager={MANAGER}", patch, _MERGE)

    async def delete(self, live: Object) -> None:
        """Deletes this very object, and not a later one of the same name. A Job would keep its pods by default."""
        options = {"preconditions": {"uid": live["metadata"]["uid"]}, "propagationPolicy": "Background"}
        try:
            await self._call("DELETE", _path(live), options)
        except ApiError as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    async def evict(self, pod: Object) -> bool:
        """Evicts this very pod. Returns False if it is gone, or if its disruption budget says to wait."""
        metadata = {field: pod["metadata"][field] for field in ("name", "namespace")}
        options = {"preconditions": {"uid": pod["metadata"]["uid"]}}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
        try:
            await self._call("POST", f"{_path(pod)}/eviction", eviction)
        except ApiError as refusal:
            if refusal.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS):
                raise
            return False
        return True

    async def list(self, kind: str, namespace: str | None, **query: str) -> bytes:
        async with self._open("GET", f"{_collection(kind, namespace)}?{urlencode(query)}") as response:
            return await response.read()

    async def watch(self, kind: str, namespace: str | None, timeout: float, **query: str) -> AsyncGenerator[bytes]:
        """Each event's JSON."""
        url = f"{_collection(kind, namespace)}?watch=true&{urlencode(query)}"
        async with self._open("GET", url, timeout=timeout) as response:
            async for line in response.content:
                yield line

    async def _call(self, method: str, url: str, body: object = None, content_type: str = _JSON) -> Object:
        async with self._open(method, url, body, content_type) as response:
            return msgspec.json.decode(await response.read(), type=Object)

    @asynccontextmanager
    async def _open(
        self, method: str, url: str, body: object = None, content_type: str = _JSON, timeout: float = _TIMEOUT
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # The typed methods would build a model of every object, and take seconds to import.
        headers = {"Accept": _JSON, "Content-Type": content_type}
        request = await self._client.param_serialize(
            method, url, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        async with (await self._client.call_api(*request, _request_timeout=timeout)).response as response:
            if response.status >= HTTPStatus.BAD_REQUEST:
                raise ApiError(response.status, _message(await response.read()))
            yield response


def describe(failure: BaseException) -> str:
    return str(failure) or type(failure).__name__


def _collection(kind: str, namespace: str | None) -> str:
    resource = RESOURCES[kind]
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{'/apis' if resource.group else '/api'}/{resource.api_version}{scope}/{resource.plural}"


def _path(body: Object) -> str:
    return f"{_collection(body['kind'], body['metadata']['namespace'])}/{body['metadata']['name']}"


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
