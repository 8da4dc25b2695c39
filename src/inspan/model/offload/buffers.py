"""Matrices laid out in buffers of bytes, and copies that run beside the computation."""

from collections.abc import Callable

import torch
from torch import Tensor

from inspan.kernels.packed.layout import Matrix, Packed
from inspan.model.weights import planes_of

_ALIGN = 128  # bytes; kernels are compiled for aligned tensors


def row_bytes(like: Matrix) -> int:
    """What one expert takes in a buffer."""
    return sum(_aligned(plane.nbytes // len(plane)) for plane in planes_of(like))


def buffer_bytes(like: Matrix) -> int:
    if len(like.shape) == 3:
        return len(like) * row_bytes(like)
    return sum(_aligned(plane.nbytes) for plane in planes_of(like))


def laid_in(buffer: Tensor, like: Matrix, experts: int | None = None) -> Matrix:
    """A matrix of the same form at the buffer's start, perhaps with another number of experts."""
    used = 0

    def next_plane(plane: Tensor) -> Tensor:
        nonlocal used
        count, each = len(plane) if experts is None else experts, plane.nbytes // len(plane)
        own = buffer[used : used + count * each]
        used += count * _aligned(each) if plane.ndim == 3 else _aligned(plane.nbytes)
        return own.view(plane.dtype).view(count, *plane.shape[1:])

    return like.map(next_plane) if isinstance(like, Packed) else next_plane(like)


def _aligned(size: int) -> int:
    return size + -size % _ALIGN


class SideCopy:
    """One copy at a time, on a stream that several share. It cannot be captured in a graph."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._done: torch.cuda.Event | None = None

    def start(self, copy: Callable[[], object]) -> None:
        """After all that has been queued so far. Without a stream, at once."""
        if self._stream is None:
            copy()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            copy()
        self._done = self._stream.record_event()

    def join(self) -> None:
        """What is queued from now on waits for it. The host does not."""
        if self._done is not None:
            torch.cuda.current_stream().wait_event(self._done)
            self._done = None


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """It goes first, since the bus is what a step waits for."""
    return None if device.type == "cpu" else torch.cuda.Stream(device, priority=-1)
