"""The key that the operator makes for a cluster that names none."""

import base64
import secrets

from epd_connector.keys import ClusterKey
from epd_operator.controller.api import Api
from epd_operator.controller.children import NameTaken
from epd_operator.controller.ownership import is_owned, owned_by
from epd_operator.render import Names, Object, key_secret
from epd_operator.render.key import KEY_FIELD


async def ensure_key(api: Api, cluster: Object, names: Names) -> str:
    """Returns a public name for the key. The Secret is created and never applied, so no race can replace it."""
    secret = await api.get("Secret", cluster["metadata"]["namespace"], names.key_secret)
    if secret is None:
        secret = await api.create(owned_by(key_secret(names, secrets.token_hex(32)), cluster))
    if not is_owned(secret, cluster):
        raise NameTaken([("Secret", names.key_secret)])
    return ClusterKey(base64.b64decode(secret["data"][KEY_FIELD]).decode()).derive("key id")[:8].hex()
