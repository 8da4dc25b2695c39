"""Random packed matrices in every shape that a file format takes in memory."""

from dataclasses import replace

import torch
from torch import bfloat16, float16, float32, int8, int16, uint8

from inspan.kernels.packed.grids import GRIDS
from inspan.kernels.packed.layout import Packed, Packing, unpacked

# The packing, the scales' type, and the other planes.
FORMS = {
    "Q8_0": (Packing(8, 32, zero=128), float16, {}),
    "Q4_0": (Packing(4, 32, zero=8), float16, {}),
    "Q5_1": (Packing(5, 32), float16, {"floors": float16}),
    "Q2_K": (Packing(2, 256, group=16), float16, {"floors": float16, "steps": uint8}),
    "Q3_K": (Packing(3, 256, zero=4, group=16), float16, {"steps": int8}),
    "Q4_K": (Packing(4, 256), float16, {"floors": float16, "steps": int16}),
    "Q6_K": (Packing(6, 256, zero=32, group=16), float16, {"steps": int8}),
    "IQ4_XS": (Packing(4, 256, "iq4"), float16, {"steps": int8}),
    **{name: (Packing.of_grid(name), float16, {}) for name in GRIDS},
    "MXFP4": (Packing(4, 32, "fp4"), uint8, {}),
    "NVFP4": (Packing(4, 0, "fp4", group=16), float32, {"steps": uint8}),
    "AWQ": (Packing(4, 128), bfloat16, {"zeros": uint8}),
    "GPTQ8": (Packing(8, 0), float16, {"zeros": uint8}),
    "mixed": (Packing(8, 64, zero=128, group=16), float32, {"floors": float32, "steps": int16}),
    "fp8": (Packing(8, 0, "fp8"), float32, {}),
    "fp8_blocks": (Packing(8, 128, "fp8"), float32, {}),
}


def empty_packed(name, *shape, device="meta"):
    packing, scale_type, others = FORMS[name]
    *rows, columns = shape
    blocks = -(-columns // (packing.block or columns))
    widths = {"floors": blocks, "zeros": blocks, "steps": columns // packing.group}
    planes = {plane: (widths[plane], dtype) for plane, dtype in others.items()}
    planes |= {"codes": (columns * packing.low_bits // 8, uint8), "scales": (blocks, scale_type)}
    if packing.high_bits:
        planes["high"] = (columns * packing.high_bits // 8, uint8)
    if packing.grid and packing.grid.extra_bytes:
        planes["steps"] = (columns // 32 * packing.grid.extra_bytes, uint8)
    tensors = {
        plane: torch.empty(*rows, width, dtype=dtype, device=device)
        for plane, (width, dtype) in planes.items()
    }
    return Packed(packing, **tensors)


def random_packed(name, *shape, device="cpu"):
    """Its product with normal inputs is of about one."""
    matrix = empty_packed(name, *shape, device=device)
    matrix.codes.random_(256)
    if matrix.high is not None:
        matrix.high.random_(256)
    if matrix.packing.levels == "fp8":  # neither NaN nor a negative zero
        matrix.codes.masked_fill_((matrix.codes & 127 == 127) | (matrix.codes == 128), 1)
    if matrix.zeros is not None:
        matrix.zeros.random_(2**matrix.packing.bits)
    if (steps := matrix.steps) is not None:
        steps.view(uint8).random_(64 if steps.dtype == int16 else 256)
        if matrix.packing.has_fp8_steps:
            steps.random_(127)  # neither NaN nor below zero
    floats = [plane for plane in (matrix.scales, matrix.floors) if plane is not None]
    for plane in floats:
        plane.random_(126, 129) if plane.dtype == uint8 else plane.uniform_(-1, 1)
    size = unpacked(matrix[:16]).square().mean().sqrt() * shape[-1] ** 0.5
    for plane in floats:
        plane.sub_(int(size.log2())) if plane.dtype == uint8 else plane.copy_(plane.float() / size)
    return matrix


def with_order(matrix, inputs):
    """Its columns take `inputs` inputs in a random order, and the rest of them take none."""
    *experts, _, columns = matrix.shape
    order = torch.rand(*experts, columns, device=matrix.codes.device).argsort(-1).int()
    return replace(matrix, order=order.masked_fill_(order >= inputs, -1))
