"""One item's embeddings as bytes in host memory, for the code that needs no torch."""

from typing import NamedTuple

from epd_connector.transport.messages import Item


class Output(NamedTuple):
    """Ready to send: each call into torch would give up the GIL, and wait for the engine loop to give it back."""

    shape: Item
    memory: memoryview
