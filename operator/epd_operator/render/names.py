"""This module gives the names and labels of a cluster's children."""

from dataclasses import dataclass
from typing import Self

from epd_connector.contracts.labels import CLUSTER_LABEL, ROLE_LABEL
from epd_operator.api.cluster import EPDCluster
from epd_operator.plan.ports import HTTP_PORT

MANAGER = "epd-operator"


def follower_role(role: str) -> str:
    """Return the followers' role. They serve no HTTP, so whatever selects a pool's pods must not find them."""
    return f"{role}-follower"


@dataclass(frozen=True)
class Names:
    """This names and labels the children of one cluster."""

    cluster: str
    namespace: str | None

    @classmethod
    def of(cls, cluster: EPDCluster) -> Self:
        return cls(cluster.metadata.name, cluster.metadata.namespace)

    def child(self, role: str) -> str:
        return f"{self.cluster}-{role}"

    @property
    def key_secret(self) -> str:
        return self.child("cache-key")

    @property
    def api_key_secret(self) -> str:
        return self.child("api-key")

    @property
    def keyring(self) -> str:
        return self.child("keyring")

    @property
    def endpoint(self) -> str:
        return f"http://{self.cluster}.{self.namespace}.svc:{HTTP_PORT}/v1"

    def selector(self, role: str) -> dict[str, str]:
        return {CLUSTER_LABEL: self.cluster, ROLE_LABEL: role}

    def labels(self, role: str) -> dict[str, str]:
        # No version label: it would restart every engine when the operator is upgraded.
        return {
            "app.kubernetes.io/name": "epd-cluster",
            "app.kubernetes.io/instance": self.cluster,
            "app.kubernetes.io/component": role,
            "app.kubernetes.io/managed-by": MANAGER,
            **self.selector(role),
        }

    def metadata(self, role: str, name: str | None = None) -> dict[str, object]:
        namespace = {"namespace": self.namespace} if self.namespace else {}
        return {"name": name or self.child(role), **namespace, "labels": self.labels(role)}
