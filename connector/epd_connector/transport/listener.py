"""Opens the two ports of a producing rank together."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import CacheSettings
from epd_connector.transport.control import ControlServer
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Message, Release, Renew, Welcome
from epd_connector.transport.server import DataServer

_M = TypeVar("_M", bound=Message)


def listen(
    peer: Peer,
    credentials: Credentials,
    settings: CacheSettings,
    stats: Stats,
    *,
    welcome: Welcome,
    request: type[_M],
    on_request: Callable[[_M, Link], int | None],
    on_lease: Callable[[Renew | Release], None],
) -> ExitStack:
    """Serve until the returned stack is closed."""
    with ExitStack() as servers:
        try:
            control = ControlServer((peer.host, peer.control), credentials.key, settings.control_timeout, on_lease)
            servers.callback(control.close)
            data = DataServer(
                (peer.host, peer.data),
                credentials,
                settings,
                stats,
                welcome=welcome,
                request=request,
                handler=on_request,
            )
            servers.callback(data.close)
        except OSError as error:
            raise OSError(
                f"The connector cannot listen on {peer.host}, ports {peer.control} and {peer.data}: {error}. "
                "Check VLLM_HOST_IP and the connector's `port`."
            ) from error
        return servers.pop_all()
