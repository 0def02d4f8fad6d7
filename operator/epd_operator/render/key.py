"""This module renders the Secrets that hold the cluster's key and its generated API key."""

import base64
from collections.abc import Mapping

from epd_operator.api.cluster import EPDCluster
from epd_operator.api.containers import KeyRef
from epd_operator.plan.pod_layout import API_KEYS_FIELD
from epd_operator.render.names import Names
from epd_operator.render.templating import Object, fill

KEY_FIELD = "key"


def key_ref(cluster: EPDCluster, key_id: str | None = None) -> KeyRef:
    """Return the key's own Secret or, given its id, its copy in the keyring."""
    names = Names.of(cluster)
    if key_id:
        return KeyRef(name=names.keyring, key=key_id)
    return cluster.spec.security.cache_key_secret_ref or KeyRef(name=names.key_secret, key=KEY_FIELD)


def key_secret(names: Names, key: str) -> Object:
    """Return the key's Secret for a resource that names none. The caller supplies the randomness."""
    return _secret(names, "cache-key", {KEY_FIELD: key}) | {"immutable": True}


def keyring_secret(names: Names, keys: Mapping[str, str]) -> Object:
    """Return the Secret with every key that a pod uses, by its id. Routers need two while a new one rolls out."""
    return _secret(names, "keyring", keys)


def api_key_secret(names: Names, key: str) -> Object:
    """Return the clients' Secret for a resource that names none. It is mutable, as users edit it to rotate keys."""
    return _secret(names, "api-key", {API_KEYS_FIELD: key})


def _secret(names: Names, role: str, entries: Mapping[str, str]) -> Object:
    data = {name: base64.b64encode(text.encode()).decode() for name, text in entries.items()}
    (secret,) = fill("key.yaml.j2", names=names, role=role, data=data)
    return secret
