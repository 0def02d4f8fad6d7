"""This module reaches an accelerator's streams by torch's device-neutral calls. A CPU has none, and gets None."""

import torch

Event = torch.Event | None
"""A point in a stream's work."""


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def side_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.Stream(device)


def record_event(stream: torch.Stream | None) -> Event:
    return None if stream is None else stream.record_event()


def use_on_this_thread(device: torch.device) -> None:
    """A new thread is on device 0, and leaving a side stream would go back and take memory there."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
