"""CUDA streams and host buffers for collectives on GPU tensors."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """A stream that lets the collective's kernels and copies overlap backward. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def wait_current_stream(self, *tensors: Tensor) -> None:
        """Order later work on this stream after what the caller's stream has queued.

        The allocator does not reuse the memory of `tensors` until that later work is complete.
        """
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            for tensor in tensors:
                tensor.record_stream(self._stream)

    def block_current_stream(self) -> None:
        """Order later work on the caller's stream after what this stream has queued."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current stream, with autocast off."""
        if not self._stream:
            yield
            return
        # A new thread starts on GPU 0, where leaving the stream would otherwise create a context.
        device = torch.cuda.device(self._stream.device)
        with device, torch.cuda.stream(self._stream), torch.autocast("cuda", enabled=False):
            yield


class HostBuffers:
    """Pinned copies of GPU tensors, for a backend that sends from host memory."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def get_buffer(self, key: Hashable, like: Tensor) -> Tensor:
        """Return the buffer for `key`, with the shape and dtype of `like`."""
        buffer = self._buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (like.shape, like.dtype):
            buffer = self._buffers[key] = torch.empty_like(like, device="cpu", pin_memory=True)
        return buffer

    def clear(self) -> None:
        """Release the buffers. The allocator does not reuse one while a copy from it is queued."""
        self._buffers.clear()

    def copy_to_host(self, key: Hashable, values: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """Start a copy on the current stream. Return the buffer, and a function that waits for the copy."""
        buffer = self.get_buffer(key, values).copy_(values, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(values.device))
        return buffer, copied.synchronize
