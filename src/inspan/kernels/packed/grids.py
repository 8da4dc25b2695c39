"""GGML's IQ1, IQ2 and IQ3 types, in which a key picks the levels of 4 or 8 columns from a table.

A unit of 32 columns has, in a `Packed`:
    codes   the low byte of each key
    high    a word of signs, unless there are nudges. Column c has bit 8 (c % 4) + `QUADS`[c // 4]
    steps   a few bytes of the unit's `extra` bits. From the lowest, those are the high bits of each
            key, the nudges, and for each group a number n, which makes the step 2n + 1

Where every eight signs have an even parity, they also carry the first four extra bits: the nth is
XORed into the first sign of the nth eight. So each type takes about as much room as in its file.

`grids.npz` has the tables, which are those of llama.cpp's `gguf` package (MIT licence).
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ZERO = 64  # a level plus this is a code of seven bits
NUDGE = 2  # what a nudge takes off the levels of its columns
QUADS = (0, 4, 1, 5, 2, 6, 3, 7)


class Grid(NamedTuple):
    keys: int  # of a unit, as are the nudges and groups
    key_bits: int
    groups: int
    step_bits: int
    halvings: int  # of every scale, which in float16 would lose bits by them
    nudges: int = 0
    has_parity: bool = False

    @property
    def bits(self) -> int:
        """Of `codes` and `high` together, for each column."""
        return self.keys // 4 + (not self.nudges)

    @property
    def extra_bytes(self) -> int:
        bits = self.keys * (self.key_bits - 8) + self.nudges + self.groups * self.step_bits
        return -(-(bits - 4 * self.has_parity) // 8)


GRIDS = {
    "IQ1_S": Grid(4, 11, 1, 3, 3, nudges=1),
    "IQ1_M": Grid(4, 11, 2, 3, 3, nudges=4),
    "IQ2_XXS": Grid(4, 8, 1, 4, 3, has_parity=True),
    "IQ2_XS": Grid(4, 9, 2, 4, 3, has_parity=True),
    "IQ2_S": Grid(4, 10, 2, 4, 3),
    "IQ3_XXS": Grid(8, 8, 1, 4, 2, has_parity=True),
    "IQ3_S": Grid(8, 9, 1, 4, 0),
}


@functools.cache
def table(name: str, device: torch.device) -> Tensor:
    """uint8 [keys, columns]: each key's levels, plus ZERO."""
    with np.load(Path(__file__).with_suffix(".npz")) as tables:
        levels = tables["IQ1" if GRIDS[name].nudges else name]
    return torch.tensor(levels + ZERO, dtype=torch.uint8, device=device)


def planes_of(grid: Grid, keys: Tensor, signs: Tensor | None, extra: Tensor) -> dict[str, Tensor]:
    """From each unit's low bytes of keys, int32 `extra` bits, and a number for each eight signs.

    With a parity, such a number has only the first seven.
    """
    planes = {"codes": keys}
    if signs is not None:
        word = _sign_words(grid.has_parity, keys.device)[signs.int()] << _count(4, keys)
        word = word.sum(-1, dtype=torch.int32)
        if grid.has_parity:
            word, extra = word ^ extra & 15, extra >> 4
        planes["high"] = word[..., None].view(torch.uint8)
    if grid.extra_bytes:
        planes["steps"] = (extra[..., None] >> 8 * _count(grid.extra_bytes, keys)).byte()
    return planes


def codes_and_steps(
    name: str, keys: Tensor, signs: Tensor | None, extras: Tensor | None
) -> tuple[Tensor, Tensor]:
    """From the three planes: a byte for each column, and an int8 for each group."""
    grid = GRIDS[name]
    keys = torch.unflatten(keys, -1, (-1, grid.keys)).int()
    extra = torch.zeros_like(keys[..., :1])
    if extras is not None:
        own = torch.unflatten(extras, -1, (-1, grid.extra_bytes)).int()
        extra = (own << 8 * _count(grid.extra_bytes, keys)).sum(-1, True, dtype=torch.int32)
    if signs is not None:
        signs = signs.contiguous().view(torch.int32)[..., None]
        if grid.has_parity:
            parity = signs ^ signs >> 16
            parity ^= parity >> 8
            parity = (parity ^ parity >> 4) & 15
            signs, extra = signs ^ parity, extra << 4 | parity

    def fields(count: int, bits: int) -> Tensor:
        nonlocal extra
        taken, extra = extra >> bits * _count(count, keys) & (1 << bits) - 1, extra >> bits * count
        return taken

    codes = table(name, keys.device)[keys | fields(grid.keys, grid.key_bits - 8) << 8].flatten(-2)
    if signs is None:
        codes -= NUDGE * fields(grid.nudges, 1).byte().repeat_interleave(32 // grid.nudges, -1)
    else:
        places = [8 * (column % 4) + QUADS[column // 4] for column in range(32)]
        is_negative = (signs >> keys.new_tensor(places) & 1).bool()
        codes = torch.where(is_negative, 2 * ZERO - codes, codes)
    return codes.flatten(-2), (2 * fields(grid.groups, grid.step_bits) + 1).char().flatten(-2)


@functools.cache
def _sign_words(has_parity: bool, device: torch.device) -> Tensor:
    """Where the first eight columns' signs lie, for each number that they may make."""
    numbers = [n | n.bit_count() % 2 << 7 for n in range(128)] if has_parity else range(256)
    words = [sum((n >> c & 1) << 8 * (c % 4) + QUADS[c // 4] for c in range(8)) for n in numbers]
    return torch.tensor(words, dtype=torch.int32, device=device)


def _count(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)
