"""The few calls that the controller makes to the API server, on plain dictionaries."""

import json
import os
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from kubernetes.aio import client, config

from epd_operator.render import Object
from epd_operator.render.names import MANAGER
from epd_operator.render.templating import quote
from epd_operator.spec import GROUP, KIND, PLURAL, VERSION


class Resource(NamedTuple):
    group: str
    version: str
    plural: str


RESOURCES = {
    KIND: Resource(GROUP, VERSION, PLURAL),
    "Deployment": Resource("apps", "v1", "deployments"),
    "Service": Resource("", "v1", "services"),
    "ServiceAccount": Resource("", "v1", "serviceaccounts"),
    "Secret": Resource("", "v1", "secrets"),
    "Role": Resource("rbac.authorization.k8s.io", "v1", "roles"),
    "RoleBinding": Resource("rbac.authorization.k8s.io", "v1", "rolebindings"),
}

_TIMEOUT = 30
# With the bare type the client encodes the body itself, with \u pairs that the server's YAML parser refuses.
_APPLY = "application/apply-patch+yaml; charset=utf-8"


class NoCredentials(Exception):
    pass


class Refused(Exception):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, configuration: Any) -> None:
        self.configuration = configuration
        self._client = client.ApiClient(configuration)

    @classmethod
    async def connect(cls) -> Self:
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise NoCredentials(f"found neither a pod's service account nor a usable kubeconfig: {error}") from error
        return cls(configuration)

    async def aclose(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", f"{_collection(kind, namespace)}/{name}")
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def create(self, body: Object) -> Object:
        collection = _collection(body["kind"], body["metadata"]["namespace"])
        return await self._call("POST", f"{collection}?fieldManager={MANAGER}", body)

    async def apply(self, body: Object, *, manager: str = MANAGER, subresource: str = "") -> Object:
        url = f"{_path(body)}{subresource}?fieldManager={manager}&force=true"
        return await self._call("PATCH", url, quote(body).encode(), _APPLY)

    async def delete(self, live: Object) -> None:
        """Deletes this very object, and not a later one of the same name."""
        try:
            await self._call("DELETE", _path(live), {"preconditions": {"uid": live["metadata"]["uid"]}})
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    async def _call(self, method: str, url: str, body: object = None, content_type: str = "application/json") -> Object:
        # The typed methods would build a model of every object, and take seconds to import.
        headers = {"Accept": "application/json", "Content-Type": content_type}
        request = await self._client.param_serialize(
            method, url, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        response = await self._client.call_api(*request, _request_timeout=_TIMEOUT)
        content = await response.read()
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise Refused(response.status, _message(content))
        answer: Object = json.loads(content)
        return answer


def _collection(kind: str, namespace: str) -> str:
    group, version, plural = RESOURCES[kind]
    return f"{f'/apis/{group}' if group else '/api'}/{version}/namespaces/{namespace}/{plural}"


def _path(body: Object) -> str:
    return f"{_collection(body['kind'], body['metadata']['namespace'])}/{body['metadata']['name']}"


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
