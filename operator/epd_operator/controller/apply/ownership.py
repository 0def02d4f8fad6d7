"""Who an object belongs to. Owner references also let the garbage collector clean up, so there is no finalizer."""

from epd_operator.controller.conditions import Blocked
from epd_operator.kube.objects import Address, with_metadata
from epd_operator.render import Object

# Apply ignores a version when it creates an object, and no object that exists has this one.
_ONLY_IF_ABSENT = "1"


class NameTaken(Blocked):
    def __init__(self, addresses: list[Address]) -> None:
        super().__init__(
            "NameTaken",
            f"{', '.join(f'{kind} {name}' for kind, name in addresses)}: already there, and not this EPDCluster's; "
            "delete what is in the way, or give the EPDCluster another name",
        )


def in_place_of(live: Object | None, child: Object) -> Object:
    """Applying the result fails if someone else's object has taken the name since `live` was read."""
    return with_metadata(child, **({"uid": live["metadata"]["uid"]} if live else {"resourceVersion": _ONLY_IF_ABSENT}))


def is_owned(child: Object, cluster: Object) -> bool:
    owners = child["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == cluster["metadata"]["uid"] and owner.get("controller") for owner in owners)


def owned_by(child: Object, cluster: Object) -> Object:
    owner = {
        "apiVersion": cluster["apiVersion"],
        "kind": cluster["kind"],
        "name": cluster["metadata"]["name"],
        "uid": cluster["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return with_metadata(child, ownerReferences=[owner])
