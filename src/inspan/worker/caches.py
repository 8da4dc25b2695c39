"""The tensors in which a rank's layers keep what they have seen."""

import torch

from inspan.core.messages import Capacity
from inspan.kernels.paged_cache import LayerCache
from inspan.kernels.recurrent_state import LayerState
from inspan.model.attention import PagedAttention
from inspan.model.delta_net import DeltaNet
from inspan.model.interface import AnyDecoder
from inspan.worker.sizing import TokenBytes
from inspan.worker.states import StatePool


class Caches:
    """In a pipeline, a stage may lack either kind of layer."""

    def __init__(
        self, decoder: AnyDecoder, dtype: torch.dtype, place: torch.device, slots: int
    ) -> None:
        self.dtype = dtype  # of keys and values
        self.attentions = [mixer for mixer in decoder.mixers if isinstance(mixer, PagedAttention)]
        recurrent = [mixer for mixer in decoder.mixers if isinstance(mixer, DeltaNet)]
        self.states = StatePool(recurrent, slots, place) if recurrent else None
        self.by_layer: list[LayerCache | LayerState] = []
        self._mixers = decoder.mixers

    @property
    def token_bytes(self) -> TokenBytes:
        sizes = [0, 0]
        for layer in self.attentions:
            sizes[layer.window > 0] += 2 * layer.kv_heads * layer.head_size * self.dtype.itemsize
        return TokenBytes(*sizes)

    @property
    def cell_bytes(self) -> int:
        return self.states.cell_bytes if self.states else 0

    def allocate(self, capacity: Capacity) -> None:
        """Left unwritten, so that on a CPU the memory is taken only as it fills."""
        self.by_layer = []
        states = iter(self.states.allocate(capacity.states) if self.states else ())
        for mixer in self._mixers:
            if isinstance(mixer, PagedAttention):
                pages = capacity.window_pages if mixer.window else capacity.pages
                self.by_layer.append(mixer.empty_cache(pages, capacity.page_size, self.dtype))
            else:
                self.by_layer.append(next(states))
