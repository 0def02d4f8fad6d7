"""Finds the spec that a cluster runs: the latest if that is valid, and otherwise the last that was. Pure.

It is kept in the status, which outlives every child, and which those who may edit a child cannot write.
"""

from collections.abc import Collection

import msgspec

from epd_operator.api.status import LastValid
from epd_operator.controller.rollout.recovered import recovered_spec
from epd_operator.kube.objects import condition_of
from epd_operator.render import Object


def last_valid(
    live: Object, owned: Collection[Object], pods: Collection[Object], *, is_valid: bool
) -> LastValid | None:
    """Returns None if the cluster has never had a valid spec."""
    generation, said = live["metadata"]["generation"], condition_of(live, "Valid")
    # A spec that an earlier release accepted is running, whatever checks have been added since.
    if is_valid or (said.get("status"), said.get("observedGeneration")) == ("True", generation):
        return LastValid(generation=generation, spec=_as_json(live["spec"]))
    if kept := live.get("status", {}).get("lastValid"):
        return LastValid.model_validate(kept)
    spec = recovered_spec(live, owned, pods)
    return LastValid(spec=_as_json(spec)) if spec else None


def resource_of(valid: LastValid, live: Object) -> Object:
    return live | {"spec": msgspec.json.decode(valid.spec)}


def _as_json(spec: Object) -> str:
    return msgspec.json.encode(spec, order="sorted").decode()
