"""This writes the reference of the checks from their docstrings, and from the tables of vLLM's flags."""

import inspect
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from hack.reference.markdown import quoted, required, table

from epd_operator.plan import flags
from epd_operator.plan.model_facts import ModelFacts
from epd_operator.plan.vllm_parser import LANGUAGE_MODEL_FLAGS
from epd_operator.plan.void_flags import VOID_FLAGS, VOID_VARIABLES
from epd_operator.validation.checks import CHECKS

_HEAD = """\
# Checks

`epd validate` and the operator run the same checks, and each message names the field and the fix. They refuse unknown
and mistyped fields, also in a `podTemplate`, and then do what this page lists. A warning does not stop a resource.

`kubectl apply` catches only some mistakes, and none in `args` or a `podTemplate`. One that gets past it sets
`Valid=False`, and the last valid spec goes on running. The API server sees no pool once server-side apply has removed
its last field, so keep one in `encoder`, such as `replicas`, if you store or share embeddings.

A check marked \\* needs the model's `config.json`, which `epd validate` takes as `--model-config`. The operator has it
only from the download Job. No check tells whether the weights fit, which [`epd plan`](../planning.md) does."""


def page() -> str:
    parts = [_HEAD]
    for module, checks in itertools.groupby(CHECKS, lambda check: check.__module__.rpartition(".")[2]):
        parts += [f"## {module.replace('_', ' ').capitalize()}", "\n".join(map(_entry, checks))]
    owned = flags.OWNED_FLAGS | flags.OWNED_ENGINE_VARIABLES | flags.OWNED_ROUTER_VARIABLES
    pages = flags.PAGE_FLAGS | flags.PAGE_VARIABLES
    parts += [
        "## Flags and variables that the operator owns",
        _advice({name: each.instead.format(pool="spec.POOL") for name, each in owned.items()}),
        "## Flags and variables that have no effect behind the router",
        "These are refused, unless the value asks for what the cluster does anyway.",
        _advice({name: each.instead for name, each in [*VOID_FLAGS.items(), *VOID_VARIABLES.items()]}),
        "## Flags and variables that change what a cache holds",
        "A change of one makes [a new revision](../rollouts.md#change-the-model). Put them in `spec.engine`.",
        _listing("Pools must agree on", (flags.CACHE_FLAGS | flags.CACHE_VARIABLES) - pages - LANGUAGE_MODEL_FLAGS),
        _listing("Only prefill and decode must agree on", pages | (flags.CACHE_FLAGS & LANGUAGE_MODEL_FLAGS)),
        "## Flags for the language model",
        _listing("Encoders do not get", LANGUAGE_MODEL_FLAGS),
    ]
    return "\n\n".join(parts)


def _entry(check: Callable[..., object]) -> str:
    text = required(f"the check {check.__module__}.{check.__name__}", inspect.getdoc(check))
    mark = r" \*" if inspect.get_annotations(check).get("model") is ModelFacts else ""
    return "- " + " ".join(text.partition("\n\n")[0].split()) + mark


def _listing(lead: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"{lead} {quoted(sorted(names))}.", 120, break_on_hyphens=False)


def _advice(advice: Mapping[str, str]) -> str:
    """Return a table in which the names that get the same advice share a row."""
    names = defaultdict(list)
    for name, text in advice.items():
        names[required(name, text)].append(name)
    return table(("Setting", "What to do"), ((quoted(same), text) for text, same in names.items()))
