"""The rules that span fields. Each is a small function that yields what is wrong and how to put it right."""

from collections.abc import Callable, Iterator

from epd_operator.spec.checks import arguments, links, model, resources
from epd_operator.spec.cluster import Spec
from epd_operator.spec.problems import Problem

CHECKS: tuple[Callable[[Spec], Iterator[Problem]], ...] = (
    model.revision_is_pinned,
    links.connectors_accept_their_settings,
    links.settings_have_a_pool,
    links.ports_are_in_range,
    links.ports_are_distinct,
    links.encoders_are_whole,
    links.kv_transfer_has_one_stage,
    links.tensor_sizes_can_be_joined,
    resources.names_are_known,
    resources.requests_fit_limits,
    resources.accelerators_match_ranks,
    arguments.arguments_are_flags,
    arguments.owned_flags_are_left_alone,
    arguments.pools_agree_on_cache_flags,
    arguments.encoders_can_return_metadata,
    arguments.pruned_videos_stay_on_one_engine,
    arguments.variables_are_the_users_own,
)


def run_checks(spec: Spec) -> list[Problem]:
    return list(dict.fromkeys(problem for check in CHECKS for problem in check(spec)))
