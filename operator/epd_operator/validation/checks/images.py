"""Rules about what the engine's image holds."""

import re
from collections.abc import Iterator

from epd_connector.contracts.versions import SUPPORTED, is_supported
from epd_operator.api.accelerators import PROFILES, VLLM_VERSION
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.topology import uses_mooncake, uses_nixl


def there_is_an_image(spec: Spec) -> Iterator[FieldError]:
    if not spec.engine.effective_image:
        yield FieldError(
            "spec.engine.image",
            f"is required, because no published image for {spec.engine.accelerator} has vLLM {VLLM_VERSION}; "
            "build one that has, and name it here",
        )


def a_published_image_suits_the_engines(spec: Spec) -> Iterator[FieldError]:
    """Only vLLM's own images, mirrored or not, are known by their names. A mirror may hold a build of the user's."""
    match = re.fullmatch(r"(.*/)?(vllm/vllm-openai[-\w]*)(?::([-\w.]+))?", spec.engine.image or "")
    if not match:
        return
    cache, repository, tag = match.groups()
    wrong = FieldError if cache in (None, "docker.io/") else warning
    version = re.match(r"v(\d+\.\d+\.\d+)", tag or "")
    built_for = next((name for name, each in PROFILES.items() if f"{repository}:" in (each.image or "")), None)
    if built_for not in (None, spec.engine.accelerator):
        yield wrong(
            "spec.engine.image",
            f"is built for {built_for}, but spec.engine.accelerator is {spec.engine.accelerator}; change one of them",
        )
    elif version and not is_supported(version[1]):
        yield wrong(
            "spec.engine.image",
            f"holds vLLM {version[1]}, but engines start only with {SUPPORTED}; remove the field, or change the tag",
        )
    elif tag in (None, "latest", "nightly"):
        yield warning("spec.engine.image", f"can move to a vLLM other than {SUPPORTED}; use the tag v{VLLM_VERSION}")


def the_stock_image_has_the_connectors(spec: Spec) -> Iterator[FieldError]:
    profile = spec.engine.profile
    for path, used, package in (
        ("spec.encoderCache.connector", uses_mooncake(spec), "Mooncake"),
        ("spec.kvCache.connector", uses_nixl(spec), "NIXL"),
    ):
        if used and spec.engine.has_stock_image and package not in profile.packages:
            yield warning(
                path,
                f"{profile.image} lacks {package}, without which engines do not start; "
                "name an image that has it in spec.engine.image, or use the bundled connector",
            )


CHECKS = (there_is_an_image, a_published_image_suits_the_engines, the_stock_image_has_the_connectors)
