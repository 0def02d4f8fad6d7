"""This module says whether the model's revision can move, and whether engines can be given a commit in its place."""

import re

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.plan import user_pods
from epd_operator.plan.vllm_parser import flags_of

REVISION_VARIABLE = "EPD_MODEL_REVISION"


def is_commit(text: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", text or ""))


def can_move(spec: Spec) -> bool:
    """Say whether the revision is a branch or a tag of a hub model."""
    return spec.model.is_on_hub and not is_commit(spec.model.revision)


def model_ref(spec: Spec) -> str | None:
    """Return `NAME` or `NAME@REVISION`, under which the commit is recorded, or None if there is none to record."""
    if not can_move(spec) or why_unpinnable(spec):
        return None
    return "@".join(filter(None, [spec.model.name, spec.model.revision]))


def why_unpinnable(spec: Spec) -> str | None:
    """Say what keeps vLLM from reporting the model's commit, or from taking it as its --revision."""
    if re.search("[:@]", spec.model.name):
        return "vLLM finds no commit for a name that is more than a repository's"
    for role in spec.pools:
        if is_switched_on(spec, role, "VLLM_USE_MODELSCOPE"):
            return "vLLM finds no commit on ModelScope"
        if other_repository(spec, role, "--hf-config-path"):
            return "vLLM would look for the model's commit in the repository of --hf-config-path too"
    return None


def other_repository(spec: Spec, role: Role, flag_name: str) -> bool:
    """Say whether the flag names a repository of the hub that is not the model's."""
    flag = flags_of(spec, role).last(flag_name)
    return bool(flag and flag.value and flag.value != spec.model.name and not flag.value.startswith("/"))


def is_true(value: str) -> bool:
    """Say whether a variable's value switches it on, as the hub's client reads HF_HUB_OFFLINE."""
    return value.strip().lower() in ("1", "true", "yes", "on")


def is_switched_on(spec: Spec, role: Role, name: str) -> bool:
    """Say whether the user switches the variable on. One whose value comes from elsewhere counts as on."""
    variable = user_pods.env_value(spec, role, name)
    return variable is not None and (not variable.value or is_true(variable.value))
