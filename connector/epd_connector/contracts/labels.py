"""The roles, and the labels and annotations that the operator puts on pods for the router to read."""

from typing import Literal

Role = Literal["encoder", "prefill", "decode"]
ROLES: tuple[Role, ...] = ("encoder", "prefill", "decode")
WHOLE_ENGINES: tuple[Role, ...] = ("prefill", "decode")
"""The roles whose engines hold the whole model, and so can serve a request alone."""

ENGINE_CONTAINER = "vllm"

CLUSTER_LABEL = "epd.dev/cluster"
ROLE_LABEL = "epd.dev/role"
FINGERPRINT_LABEL = "epd.dev/fingerprint"

PROTOCOL_LABEL = "epd.dev/protocol"
PROTOCOL = 2
"""The version of all that routers and engines tell each other. Raise it when a release changes any of that."""

DATA_RANKS_ANNOTATION = "epd.dev/data-ranks"
ENCODER_CONNECTOR_ANNOTATION = "epd.dev/encoder-connector"
KEY_ID_ANNOTATION = "epd.dev/cache-key-id"
MODEL_ANNOTATION = "epd.dev/model"
POOLS_ANNOTATION = "epd.dev/pools"
