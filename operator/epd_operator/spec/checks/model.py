"""Rules about where the weights come from."""

import re
from collections.abc import Iterator

from epd_operator.spec.cluster import Spec
from epd_operator.spec.problems import Problem, Risk


def revision_is_pinned(spec: Spec) -> Iterator[Problem]:
    if spec.model.is_on_hub and not re.fullmatch("[0-9a-f]{40}", spec.model.revision or ""):
        yield Risk(
            "spec.model.revision",
            f"{spec.model.revision or 'the default branch'} can move, so a pod that starts later may load other "
            "weights; give a full commit hash",
        )


CHECKS = (revision_is_pinned,)
