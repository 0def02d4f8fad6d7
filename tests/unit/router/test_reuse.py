"""The router's part in encoding once."""

import pytest

CHOICES = [{"message": {"content": "x"}, "finish_reason": "stop"}]


@pytest.mark.parametrize("across", [True, False])
async def test_an_encoder_is_told_of_the_others_in_the_order_that_would_own_the_item(start, across):
    names = ["encoder", "encoder2", "encoder3"]
    stack = await start(*names, "decode", cross_encoder_cache=across)
    for name in names:
        stack.declare_ports(name, {"ec-ctl-0-0": 14579, "ec-data-0-0": 14580})
    owners, addresses = [], {name: stack.address(name) for name in names}
    for _ in names:
        await stack.ask(stack.image())
        (owner,) = (name for name in names if getattr(stack, name).calls and name not in owners)
        owners.append(owner)
        stack.remove(owner)
    peers = [{"host": addresses[name], "control": 14579, "data": 14580} for name in owners[1:]]
    assert getattr(stack, owners[0]).calls[0].get("ec_transfer_params") == ({"epd_peers": peers} if across else None)
    assert "ec_transfer_params" not in getattr(stack, owners[-1]).calls[0]


@pytest.mark.parametrize(
    ("report", "route"), [({"complete": True}, "cached"), ({"failure": "not_offered"}, "fallback"), ({}, "fallback")]
)
async def test_without_an_encoder_the_route_says_whether_shared_storage_had_the_items(start, report, route):
    stack = await start("encoder", "decode", shared_storage=True)
    stack.remove("encoder")
    stack.decode.respond(choices=CHOICES, ec_transfer_params={"epd_report": report})
    assert (await stack.ask(stack.image())).route == f"encode={route},prefill=local"
    assert stack.decode.calls[0]["ec_transfer_params"] == {"epd_report": True}
    assert await stack.metric("epd_router_fallbacks_total") == (route == "fallback")
