"""Rules about where the weights and vLLM come from."""

import re
from collections.abc import Iterator

from epd_connector.versions import SUPPORTED, is_supported
from epd_operator.spec.cluster import Spec
from epd_operator.spec.links import uses_mooncake, uses_nixl
from epd_operator.spec.problems import Problem, Risk


def revision_is_pinned(spec: Spec) -> Iterator[Problem]:
    if spec.model.is_on_hub and not re.fullmatch("[0-9a-f]{40}", spec.model.revision or ""):
        blind = [name for name, used in (("Mooncake", uses_mooncake(spec)), ("NIXL", uses_nixl(spec))) if used]
        mixing = f", and {' and '.join(blind)} would mix their caches without noticing" if blind else ""
        yield Risk(
            "spec.model.revision",
            f"{spec.model.revision or 'the default branch'} can move, so a pod that starts later may load other "
            f"weights{mixing}; give a full commit hash",
        )


def image_has_a_supported_vllm(spec: Spec) -> Iterator[Problem]:
    """Only the tags of vLLM's own images are known to be its version."""
    tag = re.fullmatch(r"(?:docker\.io/)?vllm/vllm-openai[-\w]*:v(\d+\.\d+\.\d+)[-\w.]*", spec.engine.image or "")
    if tag and not is_supported(tag[1]):
        yield Problem(
            "spec.engine.image",
            f"holds vLLM {tag[1]}, but engines start only with {SUPPORTED}; remove the field, or change the tag",
        )


CHECKS = (revision_is_pinned, image_has_a_supported_vllm)
