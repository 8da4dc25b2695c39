"""Activations. A gated one acts on a row's first half, which then multiplies its second half."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, tl

_BLOCK = 1024
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "squared_relu": lambda x: x.relu().square(),
    "clamped_silu": lambda x: (low := x.clamp(max=7)) * torch.sigmoid(1.702 * low),
}


def chosen(activation: Activation | None, gated: bool) -> Activation | None:
    """A gate that names no activation has SiLU."""
    return activation or ("silu" if gated else None)


def reference(x: Tensor, function: Activation = "silu", gated: bool = True) -> Tensor:
    if not gated:
        return _FUNCTIONS[function](x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, dim=-1)
    if function == "clamped_silu":
        up = up.clamp(-7, 7) + 1
    return (_FUNCTIONS[function](gate) * up).to(x.dtype)


def activate_rows(
    x: Tensor,
    function: Activation | None = "silu",
    gated: bool = True,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x` may come in parts that are yet to be added up: [parts, rows, width]."""
    rows, width = x.shape[-2], x.shape[-1] // (2 if gated else 1)
    out = x.new_empty(rows, width, dtype=dtype)
    launch(
        _activation,
        (rows * ceil_div(width, _BLOCK),),
        *(x, out, rows * x.shape[-1]),
        FUNCTION=function,
        GATED=gated,
        PARTS=len(x) if x.ndim == 3 else 1,
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out


@jit()
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        result = tl.where(x < 0.0, 0.0, x)  # which keeps a NaN
    elif FUNCTION == "squared_relu":
        result = tl.where(x < 0.0, 0.0, x * x)
    elif FUNCTION == "gelu":
        result = 0.5 * x * (1.0 + tl.erf(x * 0.7071067812))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        result = x / (1.0 + tl.exp(-x * (1.5957691216 + 0.0713548163 * x * x)))
    elif FUNCTION == "clamped_silu":
        x = tl.minimum(x, 7.0, tl.PropagateNan.ALL)
        result = x / (1.0 + tl.exp(-1.702 * x))
    else:
        result = x / (1.0 + tl.exp(-x))
    return result


@jit()
def gate_with(gate: tl.tensor, up: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "clamped_silu":
        up = tl.clamp(up, -7.0, 7.0, tl.PropagateNan.ALL) + 1.0
    return activate(gate, FUNCTION) * up


@jit()
def _activation(
    x: tl.tensor,
    out: tl.tensor,
    part_size: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = x + row * (2 if GATED else 1) * WIDTH + columns
    await_inputs(OVERLAP)
    result, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        result += tl.load(cells + part * part_size, inside, other=0.0)
        if GATED:
            up += tl.load(cells + part * part_size + WIDTH, inside, other=0.0)
    if GATED:
        result = gate_with(result, up, FUNCTION)
    elif FUNCTION is not None:
        result = activate(result, FUNCTION)
    tl.store(out + row * WIDTH + columns, result, inside)
