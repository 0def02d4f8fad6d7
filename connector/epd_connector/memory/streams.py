"""An accelerator's streams, by torch's device-neutral calls. A CPU has none: its work is done when the call returns."""

import torch

Mark = torch.Event | None
"""A point in a stream's work."""


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def side_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.Stream(device)


def mark(stream: torch.Stream | None) -> Mark:
    return None if stream is None else stream.record_event()


def use_on_this_thread(device: torch.device) -> None:
    """A new thread is on device 0, and leaving a side stream would go back and take memory there."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
