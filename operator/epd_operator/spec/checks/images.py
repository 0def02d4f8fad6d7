"""Rules about what the engine's image holds."""

from collections.abc import Iterator

from epd_operator.spec.accelerators import VLLM_VERSION
from epd_operator.spec.cluster import Spec
from epd_operator.spec.links import uses_mooncake, uses_nixl
from epd_operator.spec.problems import Problem, Risk


def there_is_an_image(spec: Spec) -> Iterator[Problem]:
    if not spec.engine.effective_image:
        yield Problem(
            "spec.engine.image",
            f"is required, because no published image for {spec.engine.accelerator} has vLLM {VLLM_VERSION}; "
            "build one that has, and name it here",
        )


def the_stock_image_has_the_connectors(spec: Spec) -> Iterator[Problem]:
    profile = spec.engine.profile
    for path, used, package in (
        ("spec.encoderCache.connector", uses_mooncake(spec), "Mooncake"),
        ("spec.kvCache.connector", uses_nixl(spec), "NIXL"),
    ):
        if used and spec.engine.effective_image == profile.image and package not in profile.packages:
            yield Risk(
                path,
                f"{profile.image} is not known to have {package}, without which engines do not start; "
                "name an image that has it in spec.engine.image, or use the bundled connector",
            )


CHECKS = (there_is_an_image, the_stock_image_has_the_connectors)
