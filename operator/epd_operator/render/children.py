"""All the objects of one cluster."""

from epd_operator.render.names import Names
from epd_operator.render.pool import pool_values
from epd_operator.render.router import router_values
from epd_operator.render.templating import Object, fill
from epd_operator.spec import EPDCluster
from epd_operator.spec.pod_layout import pod_roles
from epd_operator.spec.pod_merge import merge
from epd_operator.spec.ports import HTTP_PORT


def render(cluster: EPDCluster, runtime_image: str, key_id: str | None = None) -> list[Object]:
    """Every child but the key's Secret.

    `runtime_image` is used unless the resource names its own. Pods read the key only when they start, so a caller that
    knows the key passes a `key_id` that changes with it, and all pods restart together.
    """
    spec = cluster.spec
    shared = {
        "names": Names(cluster.metadata.name, cluster.metadata.namespace),
        "runtime_image": spec.runtime_image or runtime_image,
        "pull_secrets": [secret.model_dump() for secret in spec.image_pull_secrets],
        "http_port": HTTP_PORT,
        "key_id": key_id,
    }
    children = []
    for role in pod_roles(spec):
        if role == "router":
            objects = fill("router.yaml.j2", **shared, **router_values(cluster))
        else:
            objects = fill("pool.yaml.j2", **shared, **pool_values(cluster, role))
        for deployment in (each["spec"] for each in objects if each["kind"] == "Deployment"):
            deployment["template"] = merge(deployment["template"], *spec.pod_templates_of(role).values())
        children += objects
    return children
