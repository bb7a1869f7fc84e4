"""Scratch memory that each thread reuses on a CPU.

The C allocator returns large blocks to the system when they are freed. Faulting them in again for every
segment can cost twice as much as the arithmetic. CUDA's caching allocator has no such cost.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

MAX_RETAINED_NUMEL = 2**22

_ScratchViews = TypeVar("_ScratchViews")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.buffer: Tensor | None = None
        self.views: dict[Hashable, Any] = {}


_state = _ThreadState()


def get_scratch(
    device: torch.device, numel: int, create_views: Callable[..., _ScratchViews], *arguments: Hashable
) -> _ScratchViews:
    """Return `create_views(buffer, *arguments)` for an uninitialized float32 `buffer` of `numel` values.

    The result is cached, and its memory is reused by this thread's next call.
    """
    if device.type != "cpu" or numel > MAX_RETAINED_NUMEL:
        return create_views(torch.empty(numel, dtype=torch.float32, device=device), *arguments)
    key = (numel, create_views, arguments)
    if key not in _state.views:
        # A tensor that is created in inference mode cannot be modified outside it.
        with torch.inference_mode(False):
            if _state.buffer is None or _state.buffer.numel() < numel:
                _state.buffer, _state.views = torch.empty(numel, dtype=torch.float32, device=device), {}
            _state.views[key] = create_views(_state.buffer[:numel], *arguments)
    views: _ScratchViews = _state.views[key]
    return views
