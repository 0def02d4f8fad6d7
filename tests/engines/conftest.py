"""A test that takes `stack` runs on every recipe, or on those that `@pytest.mark.stacks(...)` names.

Tests are ordered by recipe, so each stack starts once and only one runs at a time. They share its caches: a test
that counts work needs pictures and prompts that no other test uses.
"""

from contextlib import ExitStack

import pytest

from rig.stack import SMOLVLM, TINY_QWEN, Recipe, running_plain, running_stack

EPD = ("encoder", "prefill", "decode")
STOCK_START = {"name": "EPD_RIG_STOCK_START", "value": "1"}
"""The engine core is spawned, so it must import the connector by itself."""
RECIPES = {
    # Workers in processes of their own, as on GPUs.
    "e-p-d": Recipe(TINY_QWEN, EPD, flags=("--distributed-executor-backend=mp",)),
    "e-pd": Recipe(TINY_QWEN, ("encoder", "decode")),
    "p-d": Recipe(TINY_QWEN, ("prefill", "decode"), spec={"prefill": {"env": [STOCK_START]}}),
    "d": Recipe(TINY_QWEN, ("decode",)),
    "smolvlm": Recipe(SMOLVLM, EPD),
}


def pytest_generate_tests(metafunc):
    if "recipe" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stacks")
        metafunc.parametrize("recipe", marker.args if marker else list(RECIPES), indirect=True, scope="package")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = [index for index, item in enumerate(items) if _recipe_of(item)]
    in_order = sorted((items[index] for index in places), key=lambda item: list(RECIPES).index(_recipe_of(item)))
    for index, item in zip(places, in_order, strict=True):
        items[index] = item


def _recipe_of(item):
    return item.callspec.params.get("recipe") if hasattr(item, "callspec") and "running" in item.fixturenames else None


@pytest.fixture(scope="package")
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture(scope="package")
def plain_server_of():
    """Keeps one plain server, for as long as the recipes have the same model."""
    with ExitStack() as current:
        servers = {}

        def server_of(model):
            if model not in servers:
                current.close()
                servers.clear()
                servers[model] = current.enter_context(running_plain(model))
            return servers[model]

        yield server_of


@pytest.fixture(scope="package")
def plain(recipe, plain_server_of):
    return plain_server_of(recipe.model)


@pytest.fixture(scope="package")
def running(recipe, plain, tmp_path_factory):
    """It asks for `plain` so that the two start side by side."""
    with running_stack(recipe, tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture
def stack(running):
    """After each test nothing is held. A failed test shows what the pods printed during it."""
    start = len(running.run.output)
    yield running
    print(running.run.output[start:][-20_000:])
    running.assert_nothing_held()
