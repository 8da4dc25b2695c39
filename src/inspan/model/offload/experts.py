"""Experts in host memory, with a cache of each layer's on the card.

A step loads what its tokens chose and the cache lacks, as `kernels/moe/paging.py` decides. A long
prompt chooses nearly all, so it does not wait for the router: once a layer has used one half of
the stage, that half takes the next layer's experts, beside the computation.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from inspan.kernels.moe.paging import Buffers, Plane, Residence
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.suite import Kernels
from inspan.model.offload.buffers import SideCopy, laid_in, row_bytes, side_stream
from inspan.model.weights import planes_of

_MOST_TOKENS_ON_DEMAND = 512  # no graph has more


class ExpertCaches:
    """What all layers share. `largest` has the bytes of the largest `gate_up` and `down`."""

    def __init__(self, kernels: Kernels, largest: Sequence[int], device: torch.device) -> None:
        self.kernels = kernels
        self.stage = torch.empty(sum(largest), dtype=torch.uint8, device=device)
        self.halves = self.stage[: largest[0]], self.stage[largest[0] :]
        stream = side_stream(device)
        self.copies = SideCopy(stream), SideCopy(stream)
        self.layers: list[LayerCache] = []
        self.totals = torch.zeros(2, dtype=torch.int64, device=device)
        self.totals_on_host = torch.zeros(2, dtype=torch.int64, pin_memory=stream is not None)
        self._reported = [0, 0]

    def add(self, host: Tensor, gate_up: Matrix, down: Matrix) -> "LayerCache":
        """Both lie in `host`. Layers are added in the order of their use, with no slots."""
        self.layers.append(LayerCache(self, len(self.layers), host, (gate_up, down)))
        return self.layers[-1]

    def take_lookups(self) -> tuple[int, int]:
        """Hits and misses since the last call, up to a step that has ended. It never waits."""
        (old_hits, old_misses), self._reported = self._reported, self.totals_on_host.tolist()
        return self._reported[0] - old_hits, self._reported[1] - old_misses


class LayerCache:
    """An `ExpertCache`."""

    def __init__(
        self, shared: ExpertCaches, index: int, host: Tensor, matrices: tuple[Matrix, Matrix]
    ) -> None:
        self._shared = shared
        self._index = index
        self._host = host
        self._matrices = matrices
        self._staged = list(map(laid_in, shared.halves, matrices))
        first, second = (len(planes_of(matrix)) for matrix in matrices)
        self._planes = range(first), range(first, first + second)
        self._is_coming = False  # whether all that it lacks is on its way
        self._uses_stage = False
        self._leads: LayerCache | None = None
        self.resize(0)

    def resize(self, slots: int) -> None:
        """Before any graph is captured."""
        stage, matrices = self._shared.stage, self._matrices
        sizes = [slots * row_bytes(matrix) for matrix in matrices]
        cache = stage.new_empty(sum(sizes) or 16)
        halves = cache, cache[sizes[0] :]
        self._slots = slots
        self._cached = [laid_in(*both, slots) for both in zip(halves, matrices, strict=True)]
        self._residence = Residence.of_first(slots, len(matrices[0]), stage.device)
        planes = []
        for three in zip(matrices, self._cached, self._staged, strict=True):
            for views in zip(*map(planes_of, three), strict=True):
                views[1].copy_(views[0][:slots], non_blocking=True)
                offsets = map(_offset, views, (self._host, cache, stage))
                planes.append(Plane(views[0][0].nbytes, *offsets))
        self._buffers = Buffers(self._host, cache, stage, planes)

    def fetch(self, chosen: Tensor) -> None:
        shared, kernels, held = self._shared, self._shared.kernels, len(self._matrices[0])
        self._uses_stage = self._slots < min(chosen.numel(), held) or self._is_coming
        if not self._is_coming:
            kernels.plan_loads(chosen, self._residence, shared.totals)
            kernels.gather_experts(self._buffers, self._residence, range(self._planes[1].stop))
        self._is_coming, self._leads = False, None
        # The last layer may compute only the tokens that are drawn from.
        if len(chosen) > _MOST_TOKENS_ON_DEMAND and self._index + 2 < len(shared.layers):
            self._leads = following = shared.layers[self._index + 1]
            following._is_coming = True
            kernels.plan_loads(None, following._residence, shared.totals)

    def borrow(self, part: int) -> list[tuple[Matrix, Tensor]]:
        self._shared.copies[part].join()
        cached = [(self._cached[part], self._residence.slots)] if self._slots else []
        return cached + [(self._staged[part], self._residence.staged)] * self._uses_stage

    def release(self, part: int) -> None:
        shared = self._shared
        shared.copies[part].join()  # even if none of its experts was chosen
        if following := self._leads:
            gather = partial(shared.kernels.gather_experts, following._buffers)
            shared.copies[part].start(
                partial(gather, following._residence, following._planes[part])
            )
        elif part and self is shared.layers[-1]:
            shared.totals_on_host.copy_(shared.totals, non_blocking=True)


def _offset(view: Tensor, buffer: Tensor) -> int:
    return int(view.storage_offset() * view.itemsize - buffer.storage_offset())
