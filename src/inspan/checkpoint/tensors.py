"""A tensor as it lies in a file, and views of it that read and copy nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from inspan.checkpoint.files import damaged
from inspan.checkpoint.ggml import BLOCKS, Block
from inspan.core.settings import Dtype

FLOAT_TYPES: dict[str, Dtype] = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class TiledHeads(NamedTuple):
    """Value heads as GGUF stores them: the first of every key head, then the second, and so on.

    transformers keeps each key head's together. They lie along `dimension`, from `start`.
    """

    dimension: int
    start: int
    key_heads: int
    per_key: int
    size: int

    def runs(self, start: int, stop: int) -> Iterator[range]:
        """Where those of transformers' indices are stored, in their order."""
        if start < (edge := min(self.start, stop)):
            yield range(start, edge)
            start = edge
        while start < stop:
            head, inside = divmod(start - self.start, self.size)
            key, own = divmod(head, self.per_key)
            first = self.start + (own * self.key_heads + key) * self.size + inside
            count = min(self.size - inside, stop - start)
            yield range(first, first + count)
            start += count


class Halves(NamedTuple):
    """A matrix that GGUF stores in two, with each head's first rows apart from its others."""

    first: "StoredTensor"  # [heads, rows, columns], as is the second
    second: "StoredTensor"
    is_transposed: bool  # the first, which is then [heads, columns, rows]


@dataclass(frozen=True)
class StoredTensor:
    """Its values lie row after row from `offset`, unless it has `strides`, in bytes.

    With a GGML type as its `dtype`, a row is a run of blocks, and `shape` still counts values.
    """

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    strides: tuple[int, ...] | None = None
    # In each run of this many rows, rope's pairs are neighbours: transformers' order is the even
    # rows, then the odd ones.
    interleaved_head: int = 0
    # What llama.cpp's converter has made of each of transformers' values.
    encoding: Literal["", "plus_one", "minus_exp"] = ""
    tiled: TiledHeads | None = None
    halves: Halves | None = None  # which then hold its values

    @property
    def block(self) -> Block:
        """The values that are stored together: one, unless the type is a quantised GGML type."""
        return BLOCKS.get(self.dtype) or Block(1, self.size // (math.prod(self.shape) or 1))

    @property
    def steps(self) -> tuple[int, ...]:
        """The bytes between neighbours along each dimension, the last one's being blocks."""
        values, block_bytes = self.block
        packed = (
            -(-math.prod(self.shape[after:]) // values) * block_bytes
            for after in range(1, len(self.shape) + 1)
        )
        return self.strides or tuple(packed)

    def transposed(self) -> "StoredTensor":
        """With the last two dimensions swapped."""
        shape, steps = self.shape, self.steps
        return replace(
            self, shape=shape[:-2] + shape[-2:][::-1], strides=steps[:-2] + steps[-2:][::-1]
        )

    def rows(self, start: int, stop: int | None = None, step: int = 1) -> "StoredTensor":
        """As `tensor[start:stop:step]`."""
        count = len(range(self.shape[0])[start:stop:step])
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            offset=self.offset + start * self.steps[0],
            size=self.size // (self.shape[0] or 1) * count,
            strides=(step * self.steps[0], *self.steps[1:]),
        )

    def at(self, index: int) -> "StoredTensor":
        """As `tensor[index]`: one expert of a stack."""
        row = self.rows(index, index + 1)
        return replace(row, shape=self.shape[1:], strides=self.steps[1:])

    def split(self, parts: int) -> list["StoredTensor"]:
        """Equal runs of its rows."""
        count = self.shape[0] // parts
        return [self.rows(part * count, (part + 1) * count) for part in range(parts)]


Tensors = dict[str, StoredTensor]


def joined(
    first: StoredTensor, second: StoredTensor | None, name: str, is_transposed: bool = False
) -> StoredTensor:
    """The matrix of these `Halves`, which need no dimension for a single head."""
    stacks = [replace(one, shape=(1, *one.shape)[-3:]) for one in (first, second) if one]
    shapes = [stack.shape for stack in stacks]
    if is_transposed:
        shapes[0] = stacks[0].transposed().shape
    if [*map(len, shapes)] != [3, 3] or shapes[0][::2] != shapes[1][::2]:
        raise damaged(first.path, f"has {name} without the tensor that completes it")
    heads, rows, columns = shapes[0]
    shape, halves = (
        (heads * (rows + shapes[1][1]), columns),
        Halves(stacks[0], stacks[1], is_transposed),
    )
    return replace(first, dtype="F32", shape=shape, size=sum(s.size for s in stacks), halves=halves)
