"""Picking tokens. `kernels.sampling.sample` has the contract."""

import torch
from torch import Tensor, float32, int32

from inspan.core.protocol.step import NAN_TOKEN
from inspan.kernels.cpu.library import Library, address
from inspan.kernels.sampling.sample import Draws, Picks


class Sample:
    def __init__(self, library: Library) -> None:
        self._run = library.function("sample", pointers=6, integers=4)

    def __call__(self, logits: Tensor, draws: Draws, first: int = 0) -> Picks:
        rows, vocab = logits.shape
        picks = Picks(torch.empty(rows, dtype=int32), torch.empty(rows))
        inputs = address(logits, float32), *(address(part, int32) for part in draws)
        self._run(*inputs, *(part.data_ptr() for part in picks), rows, vocab, first, NAN_TOKEN)
        return picks
