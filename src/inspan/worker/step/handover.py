"""The stream on its way between pipeline stages, which may each compute in another type."""

import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.pools import StepLimits
from inspan.worker.device import Device


class Handover:
    """Its buffer has an address that lasts, for graphs."""

    def __init__(self, spec: ModelSpec, limits: StepLimits, device: Device) -> None:
        self._width = spec.stream_width
        self._own = device.activation_dtype
        sent = torch.float32 if limits.has_unlike_stages else self._own
        shape = limits.max_num_batched_tokens, spec.handed_on(sent.itemsize)
        self.buffer = torch.zeros(shape, dtype=sent, device=device.torch_device)

    def take(self, tokens: int) -> Tensor:
        """Always a copy."""
        arrived = self.buffer[:tokens]
        return arrived.clone() if arrived.dtype == self._own else self._recast(arrived, self._own)

    def put(self, stream: Tensor) -> None:
        sent = self.buffer.dtype
        self.buffer[: len(stream)] = stream if stream.dtype == sent else self._recast(stream, sent)

    def _recast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Columns past the stream's hold bits, and not numbers."""
        stream, rest = x[:, : self._width].to(dtype), x[:, self._width :]
        if not rest.shape[1]:
            return stream
        return torch.cat([stream, rest.flatten().clone().view(dtype).view(len(x), -1)], 1)
