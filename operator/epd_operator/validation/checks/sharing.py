"""Rules about crossEncoderCache that hold for both connectors."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from epd_connector.contracts.settings import MIN_BUFFER_SIZE
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.topology import encoder_offload, shared_storage

SHARING = "spec.encoderCache.crossEncoderCache"


def sharing_has_encoders(spec: Spec) -> Iterator[FieldError]:
    if spec.encoder_cache.cross_encoder_cache.enabled and not spec.encoder:
        yield FieldError(f"{SHARING}.enabled", "needs an encoder pool; add spec.encoder or remove this")


def bounds_are_in_use(spec: Spec) -> Iterator[FieldError]:
    sharing, offload = spec.encoder_cache.cross_encoder_cache, encoder_offload(spec, "encoder")
    writes = offload or shared_storage(spec) or (sharing.enabled and spec.encoder_cache.connector == "mooncake")
    for name in sorted(sharing.model_fields_set - {"enabled"}):
        if not (sharing.enabled or offload if name == "read_buffer_size" else writes):
            fix = "add spec.encoderCache.sharedStorage" if sharing.enabled else f"set {SHARING}.enabled"
            yield warning(f"{SHARING}.{to_camel(name)}", f"has no effect; {fix} or remove this")


def bounds_hold_an_item(spec: Spec) -> Iterator[FieldError]:
    for name in "max_pending_size", "read_buffer_size":
        if (size := getattr(spec.encoder_cache.cross_encoder_cache, name)) < MIN_BUFFER_SIZE:
            yield warning(
                f"{SHARING}.{to_camel(name)}", f"is {size} bytes, less than most items; write a size like 128Mi"
            )


CHECKS = (sharing_has_encoders, bounds_are_in_use, bounds_hold_an_item)
