"""The fused matrix product, for any number of rows. `kernels.linear.matvec` has the contract."""

import ctypes
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, float32

from inspan.core.model.spec import Activation
from inspan.kernels import norm as rms
from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.norm import Norm
from inspan.kernels.packed import grids
from inspan.kernels.packed.layout import LEVELS, Matrix, Packed, ordered

# As in activation.h.
_NAMES = None, "silu", "gelu_tanh", "relu", "clamped_silu", "squared_relu", "gelu"
ACTIVATIONS = {name: number for number, name in enumerate(_NAMES)}
_LEVELS = {name: torch.tensor(levels, dtype=float32) for name, levels in LEVELS.items()}


class Product:
    def __init__(self, library: Library, may_round: bool) -> None:
        """With `may_round`, a lone row meets whole-number codes as 16-bit integers."""
        self._run = library.function("product", pointers=7, integers=8, floats=2)
        self._may_round = may_round
        self._described: WeakKeyDictionary[Packed, ctypes.Array[ctypes.c_int64]] = (
            WeakKeyDictionary()
        )

    def __call__(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        activation: Activation | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if isinstance(weight, Packed):
            if weight.order is not None:
                x, norm = ordered(rms.reference(x, None, norm) if norm else x, weight.order), None
            if weight not in self._described:
                self._described[weight] = _describe(weight)
            plain, packed = None, self._described[weight]
            stored = norm.weight.dtype if norm else float32 if bias is None else bias.dtype
        else:
            plain, packed, stored = address(weight, weight.dtype), None, weight.dtype
        (rows, columns), outputs = x.shape, len(weight) // (2 if gated else 1)
        if out is None:
            out = torch.empty(rows, outputs, dtype=float32) if add_to is None else add_to
        if not self._run(
            address(x, float32),
            plain,
            packed,
            None if bias is None else address(bias, stored),
            address(norm.weight, stored) if norm else None,
            address(norm.bias, stored) if norm and norm.bias is not None else None,
            address(out, float32),
            rows,
            columns,
            outputs,
            FORMATS[stored],
            ACTIVATIONS[activation],
            gated,
            add_to is not None,
            self._may_round,
            norm.eps if norm else 0.0,
            norm.plus_one if norm else 0.0,
        ):
            raise MemoryError
        return out


def _describe(matrix: Packed) -> "ctypes.Array[ctypes.c_int64]":
    """The `Packed` of packed.h, all of whose fields have 64 bits."""
    packing, scale_type, steps = matrix.packing, matrix.scales.dtype, matrix.steps
    step_bytes, lookup = 0 if steps is None else steps.element_size(), [0] * 8
    if grid := packing.grid:
        table = address(grids.table(packing.levels, matrix.codes.device), torch.uint8)
        lookup = [table, *grid]
        packing, step_bytes = packing.looked_up, grid.extra_bytes
    tensors = matrix.codes, matrix.high, matrix.scales, matrix.floors, matrix.zeros, steps
    fields = [
        *(0 if t is None else address(t, t.dtype) for t in (*tensors, _LEVELS.get(packing.levels))),
        *(*matrix.shape, packing.bits, packing.levels == "fp8"),
        *(packing.zero, packing.group, packing.block),
        step_bytes,
        packing.has_fp8_steps,
        -1 if scale_type == torch.uint8 else FORMATS[scale_type],
        *lookup,
    ]
    return (ctypes.c_int64 * len(fields))(*fields)
