"""The loop of a product on the matrix units, for every kind of weight, and what ends it."""

from __future__ import annotations

from inspan.kernels.linear.activation import activate, gate_with
from inspan.kernels.packed.tile_sums import packed_tile_sums
from inspan.kernels.toolchain import await_inputs, jit, tl


@jit()
def tile_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
    PLAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], over the columns from `begin` to `end`. EVEN: those are whole tiles.

    Weights go on the left, since a matrix unit takes narrow tiles only on the right. There is a
    PLAN if they must be unpacked. It awaits the inputs.
    """
    ROWS: tl.constexpr = row.shape[0]
    TOKENS: tl.constexpr = token.shape[0]
    rows = row.to(tl.int64)[:, None]
    if PLAN is not None:
        own = row.to(tl.int64 if PLAN.is_long else tl.int32)
        if GATED:  # eight of each in turn, which gives a thread both
            own = tl.reshape(own, (ROWS // 8, 1, 8)) + tl.arange(0, 2)[:, None] * outputs
        result = packed_tile_sums(
            x, token, weight, tl.ravel(own), columns, begin, end, PACKING, WIDTH, PLAN, OVERLAP
        )
        if GATED:
            both = tl.permute(tl.reshape(result, (ROWS // 8, 2, 8, TOKENS)), 0, 2, 3, 1)
            result, up = tl.split(tl.reshape(both, (ROWS, TOKENS, 2)))
    else:
        await_inputs(OVERLAP)
        column = tl.arange(0, WIDTH)[None, :]
        inputs = x + token[:, None] * columns + column
        result, up = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(begin, end, WIDTH):
            start = tl.multiple_of(start, WIDTH)
            inside = (column + start < columns) | EVEN
            right = tl.trans(tl.load(inputs + start, inside, other=0.0))
            result = _add(result, weight, rows, start, columns, inside, right, PACKING, EVICTION)
            if GATED:
                ups = rows + outputs
                up = _add(up, weight, ups, start, columns, inside, right, PACKING, EVICTION)

    result = _settle(result, x_scales, token, weight, bias, rows, begin, PACKING)
    if GATED:
        up = _settle(up, x_scales, token, weight, bias, rows + outputs, begin, PACKING)
        result = gate_with(result, up, FUNCTION)
    elif FUNCTION is not None:
        result = activate(result, FUNCTION)
    return result


@jit()
def _add(
    total: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    right: tl.tensor,
    PACKING: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = right.shape[0]
    cells = rows * columns + tl.arange(0, WIDTH)[None, :]
    if PACKING is None:
        left = tl.load(weight + cells + start, inside, other=0.0, eviction_policy=EVICTION)
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        codes = weight[0].to(tl.pointer_type(right.dtype))
        left = tl.load(codes + cells + start, inside, other=0.0, eviction_policy=EVICTION)
        if PACKING.block:
            block = rows * tl.cdiv(columns, PACKING.block) + start // PACKING.block
            total += tl.dot(left, right) * tl.load(weight[2] + block).to(tl.float32)
        else:
            total = tl.dot(left, right, total)
    return total


@jit()
def _settle(
    total: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    begin: tl.tensor,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """Applies the scales that the loop left out, and in the first part the bias."""
    if x_scales is not None:
        total *= tl.load(x_scales + token)[None, :]
        if not PACKING.block:
            total *= tl.load(weight[2] + rows).to(tl.float32)
    if bias is not None:
        total += tl.where(begin == 0, tl.load(bias + rows).to(tl.float32), 0.0)
    return total
