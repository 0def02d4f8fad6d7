"""Rules about where the weights come from."""

import re
from collections.abc import Iterator

from epd_operator.spec.fields.cluster import Spec
from epd_operator.spec.plan.links import uses_mooncake, uses_nixl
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


def name_is_an_id_or_a_path(spec: Spec) -> Iterator[Problem]:
    name = spec.model.name
    if page := re.match(r"(?:https?://|(?=(?:huggingface|hf)\.co/))[^/]*/?([^/]*/?[^/?#]*)", name):
        yield Problem("spec.model.name", f"is a web address; write the model's id, such as {page[1] or 'org/model'}")
    elif spec.model.is_on_hub and name.count("/") > 1:
        yield Problem("spec.model.name", "is neither a hub id, such as org/model, nor a path, which starts with /")


CHECKS = (name_is_an_id_or_a_path, revision_is_pinned)
