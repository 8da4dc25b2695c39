"""Copies between host and device that never wait for the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]  # of int32 or float32
_Views = TypeVar("_Views")
_ALIGN = 4  # words; Triton compiles a kernel again for a pointer that is not 16-byte aligned


class Packet(Generic[_Views]):
    """Named arrays in one host buffer, so that they cost one copy. `make` takes their views."""

    def __init__(
        self, arrays: Mapping[str, Array], device: torch.device, make: Callable[..., _Views]
    ) -> None:
        self._arrays = arrays
        self._device = device
        self._make = make
        self._offsets = {}
        size = 0
        for name, array in arrays.items():
            self._offsets[name] = size
            size += -(-array.size // _ALIGN) * _ALIGN
        # torch reuses a pinned buffer only once the copies from it have ended.
        self._host = torch.empty(size, dtype=torch.int32, pin_memory=device.type != "cpu")
        words = self._host.numpy()
        for offset, array in zip(self._offsets.values(), arrays.values(), strict=True):
            words[offset : offset + array.size] = array.reshape(-1).view(np.int32)

    def upload(self) -> tuple[Tensor, _Views]:
        """A new device buffer, and the arrays as views of it."""
        buffer = self._host.to(self._device, non_blocking=True)
        views = {}
        for name, array in self._arrays.items():
            view = buffer[self._offsets[name] : self._offsets[name] + array.size].view(array.shape)
            views[name] = view.view(torch.float32) if array.dtype == np.float32 else view
        return buffer, self._make(**views)

    def overwrite(self, buffer: Tensor) -> None:
        """Refill a buffer that came from arrays of the same shapes."""
        buffer.copy_(self._host, non_blocking=True)


def upload(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    named = {str(index): array for index, array in enumerate(arrays)}
    return list(Packet(named, device, dict).upload()[1].values())


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = None if device.type == "cpu" else torch.cuda.current_stream().record_event()

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def lists(self) -> list[list[Any]]:
        return [tensor.tolist() for tensor in self._arrived()]

    def arrays(self) -> list[Array]:
        return [tensor.numpy() for tensor in self._arrived()]

    def _arrived(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self._tensors
