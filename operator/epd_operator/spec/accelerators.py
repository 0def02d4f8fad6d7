"""What differs between kinds of hardware, as data."""

from dataclasses import dataclass
from typing import Literal

VLLM_VERSION = "0.35.0"

Accelerator = Literal["nvidia", "cpu"]


@dataclass(frozen=True)
class Profile:
    image: str
    """The stock vLLM image."""

    buffer_device: str
    """The torch device type of Mooncake's and NIXL's buffers."""

    resource: str | None = None
    """The device plugin's resource, of which each rank needs one."""

    encoder_args: tuple[str, ...] = ()
    """Defaults for encoders, each of which gives way to the same flag in the user's `args`."""


PROFILES: dict[Accelerator, Profile] = {
    "nvidia": Profile(
        image=f"vllm/vllm-openai:v{VLLM_VERSION}",
        buffer_device="cuda",
        resource="nvidia.com/gpu",
        # The token budget is meant for a language model, and would keep an encoder's batches small.
        # This is the value in vLLM's own disaggregated encoder example.
        encoder_args=("--max-num-batched-tokens=114688",),
    ),
    "cpu": Profile(image=f"vllm/vllm-openai-cpu:v{VLLM_VERSION}", buffer_device="cpu"),
}
