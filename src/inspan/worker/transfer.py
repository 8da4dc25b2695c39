"""Copies between host and device that never wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]  # of int32 or float32
_ALIGN = 4  # words; Triton compiles a kernel again for a pointer that is not 16-byte aligned


class Packet:
    """Several arrays in one host buffer, so that they cost one copy."""

    def __init__(self, arrays: Sequence[Array], device: torch.device) -> None:
        self._arrays = arrays
        self._device = device
        self._offsets = []
        size = 0
        for array in arrays:
            self._offsets.append(size)
            size += -(-array.size // _ALIGN) * _ALIGN
        # torch reuses a pinned buffer only once the copies from it have ended.
        self._host = torch.empty(size, dtype=torch.int32, pin_memory=device.type != "cpu")
        words = self._host.numpy()
        for offset, array in zip(self._offsets, arrays, strict=True):
            words[offset : offset + array.size] = array.reshape(-1).view(np.int32)

    def upload(self) -> tuple[Tensor, list[Tensor]]:
        """A new device buffer, and each array as a view of it."""
        buffer = self._host.to(self._device, non_blocking=True)
        views = []
        for offset, array in zip(self._offsets, self._arrays, strict=True):
            view = buffer[offset : offset + array.size].view(array.shape)
            views.append(view.view(torch.float32) if array.dtype == np.float32 else view)
        return buffer, views

    def overwrite(self, buffer: Tensor) -> None:
        """Refill a buffer that came from arrays of the same shapes."""
        buffer.copy_(self._host, non_blocking=True)


def upload(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    return Packet(arrays, device).upload()[1]


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = None if device.type == "cpu" else torch.cuda.current_stream().record_event()

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def lists(self) -> list[list[Any]]:
        if self._event is not None:
            self._event.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
