"""A step as the kernels get it, once it has been prepared."""

import itertools

import torch

from inspan.kernels.step import Step


def make_step(rows, device="cpu", padding=0, decoding=None):
    """From each row's (slot, start, count). `padding` adds tokens, and empty rows of both kinds."""
    if decoding is None:
        decoding = next((i for i, row in enumerate(rows) if row[2] > 1), len(rows))
    ends = list(itertools.accumulate(count for _, _, count in rows))
    table = [(end - n, n, slot, start) for end, (slot, start, n) in zip(ends, rows, strict=True)]
    empty = [(0, 0, 0, 0)] * padding
    table = table[:decoding] + empty + (table[decoding:] + empty if table[decoding:] else [])
    slots = [slot for slot, _, count in rows for _ in range(count)]
    positions = [start + index for _, start, count in rows for index in range(count)]
    decoded = ends[decoding - 1] if decoding else 0

    def ints(values, pad=None):
        values = list(values) + [pad] * padding * (pad is not None)
        return torch.tensor(values, dtype=torch.int32, device=device)

    return Step(
        rows=ints(table).view(-1, 4),
        row_draws=ints([(-1, 0)] * len(table)),
        kept=ints([0] * len(table)),
        tokens=ints([0] * len(slots), 0),
        positions=ints(positions, 0),
        slots=ints(slots, -1),
        decoding_slots=ints(slots[:decoded], -1),
        draw_slots=ints([]),
        decoding_rows=decoding + padding,
    )
