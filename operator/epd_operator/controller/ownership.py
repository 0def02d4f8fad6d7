"""Who an object belongs to. Owner references also let the garbage collector clean up, so there is no finalizer."""

from epd_operator.render import Object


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


def with_metadata(body: Object, **fields: object) -> Object:
    return {**body, "metadata": {**body["metadata"], **fields}}


def reference_to(live: Object) -> Object:
    """The start of a patch that can reach only this very object, and not a later one of the same name."""
    metadata = {field: live["metadata"][field] for field in ("name", "namespace", "uid")}
    return {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata}
