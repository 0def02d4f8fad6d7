"""Rules about crossEncoderCache that hold for both connectors."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from epd_connector.settings import MIN_BUFFER_SIZE
from epd_operator.spec.fields.cluster import Spec
from epd_operator.spec.plan.disks import encoder_offload, shared_storage
from epd_operator.spec.problems import Problem, Risk

SHARING = "spec.encoderCache.crossEncoderCache"


def sharing_has_encoders(spec: Spec) -> Iterator[Problem]:
    if spec.encoder_cache.cross_encoder_cache.enabled and not spec.encoder:
        yield Problem(f"{SHARING}.enabled", "needs an encoder pool; add spec.encoder or remove this")


def bounds_are_in_use(spec: Spec) -> Iterator[Problem]:
    sharing, offload = spec.encoder_cache.cross_encoder_cache, encoder_offload(spec, "encoder")
    writes = offload or shared_storage(spec) or (sharing.enabled and spec.encoder_cache.connector == "mooncake")
    for name in sorted(sharing.model_fields_set - {"enabled"}):
        if not (sharing.enabled or offload if name == "read_buffer_size" else writes):
            fix = "add spec.encoderCache.sharedStorage" if sharing.enabled else f"set {SHARING}.enabled"
            yield Risk(f"{SHARING}.{to_camel(name)}", f"has no effect; {fix} or remove this")


def bounds_hold_an_item(spec: Spec) -> Iterator[Problem]:
    for name in "max_pending_size", "read_buffer_size":
        if (size := getattr(spec.encoder_cache.cross_encoder_cache, name)) < MIN_BUFFER_SIZE:
            yield Risk(f"{SHARING}.{to_camel(name)}", f"is {size} bytes, less than most items; write a size like 128Mi")


CHECKS = (sharing_has_encoders, bounds_are_in_use, bounds_hold_an_item)
