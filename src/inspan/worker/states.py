"""The cells of recurrent state on the device, and which one each slot has."""

import math

import numpy as np
import torch
from torch import Tensor

from inspan.core.step import StepPlan
from inspan.kernels.paged_cache import Ints, Rows
from inspan.kernels.recurrent_state import LayerState, plan_states
from inspan.model.delta_net import DeltaNet


class StatePool:
    """All layers lie in the same tensors, so that a cell is copied in two launches."""

    def __init__(self, layers: list[DeltaNet], slots: int, place: torch.device) -> None:
        self._layers = len(layers)
        self._shapes = layers[0].state_shapes
        self._place = place
        self._cells = np.zeros(slots, np.int32)  # so the steps of a warm-up all share the first
        self._tensors: list[Tensor] = []

    @property
    def cell_bytes(self) -> int:
        return self._layers * sum(math.prod(shape) * kind.itemsize for shape, kind in self._shapes)

    def allocate(self, cells: int) -> list[LayerState]:
        self._tensors = [
            torch.empty(self._layers, cells, *shape, dtype=dtype, device=self._place)
            for shape, dtype in self._shapes
        ]
        self._fill(0, None)
        return [LayerState(*own) for own in zip(*self._tensors, strict=True)]

    def before(self, plan: StepPlan) -> None:
        for grant in plan.state_grants:
            self._cells[grant.slot] = grant.cell
            self._fill(grant.cell, grant.snapshot)

    def lay_out(self, rows: Rows, decoding_room: int) -> list[Ints]:
        return plan_states(rows, self._cells[rows.slots], decoding_room)

    def after(self, plan: StepPlan) -> None:
        for source, cell in plan.snapshots:
            self._fill(cell, source)

    def _fill(self, cell: int, source: int | None) -> None:
        for tensor in self._tensors:
            if source is None:
                tensor[:, cell].zero_()
            elif source != cell:  # in a full pool, a sequence takes over its snapshot's cell
                tensor[:, cell].copy_(tensor[:, source])
