"""Where the cluster's key is kept."""

import base64

from epd_operator.render.names import Names
from epd_operator.render.templating import Object, fill
from epd_operator.spec import EPDCluster
from epd_operator.spec.containers import KeyRef

KEY_FIELD = "key"


def key_ref(cluster: EPDCluster) -> KeyRef:
    names = Names(cluster.metadata.name, cluster.metadata.namespace)
    return cluster.spec.security.cache_key_secret_ref or KeyRef(name=names.key_secret, key=KEY_FIELD)


def key_secret(names: Names, key: str) -> Object:
    """The Secret that pods read when the resource names none. The caller supplies the randomness."""
    (secret,) = fill("key.yaml.j2", names=names, data={KEY_FIELD: base64.b64encode(key.encode()).decode()})
    return secret
