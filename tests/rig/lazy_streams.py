"""An accelerator's streams on the CPU, at their most hostile: work runs only when something waits for it.

A copy that lacks a wait therefore gives wrong bytes every time, where a real device would give them now and then.
"""

import collections
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class _Event:
    def __init__(self, stream):
        self._stream, self._position = stream, stream.done + len(stream.queued)

    def synchronize(self):
        with torch.inference_mode(), torch.utils._python_dispatch._disable_current_modes():
            while self._stream.done < self._position:
                self._stream.done += 1
                self._stream.queued.popleft()()


class LazyStream(TorchDispatchMode):
    """Inside `with`, the operations that move bytes are queued."""

    def __init__(self):
        super().__init__()
        self.queued, self.done = collections.deque(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (aten.copy_.default, aten.index_copy_.default):
            self.queued.append(functools.partial(operation, *args, **kwargs or {}))
            return args[0]
        if operation == aten.index_select.default:
            result = torch.zeros_like(operation(*args))
            self.queued.append(lambda: result.copy_(operation(*args)))
            return result
        return operation(*args, **kwargs or {})

    def record_event(self):
        return _Event(self)

    def wait_event(self, event):
        self.queued.append(event.synchronize)

    def synchronize(self):
        self.record_event().synchronize()
