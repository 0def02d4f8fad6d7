"""Rules about where the weights come from."""

import re
from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.revision import can_move, why_unpinnable


def revision_can_be_pinned(spec: Spec) -> Iterator[FieldError]:
    if can_move(spec) and (why := why_unpinnable(spec)):
        yield warning(
            "spec.model.revision",
            f"{spec.model.revision or 'the default branch'} can move, and {why}, so a pod that starts later may load "
            "other weights; give a revision that does not move, or a path as spec.model.name",
        )


def name_is_an_id_or_a_path(spec: Spec) -> Iterator[FieldError]:
    name = spec.model.name
    if page := re.match(r"(?:https?://|(?=(?:huggingface|hf)\.co/))[^/]*/?([^/]*/?[^/?#]*)", name):
        yield FieldError("spec.model.name", f"is a web address; write the model's id, such as {page[1] or 'org/model'}")
    elif spec.model.is_on_hub and name.count("/") > 1:
        yield FieldError("spec.model.name", "is neither a hub id, such as org/model, nor a path, which starts with /")


CHECKS = (name_is_an_id_or_a_path, revision_can_be_pinned)
