"""Picking tokens. `kernels.sample` has the contract."""

import torch
from torch import Tensor, float32, int32

from inspan.core.step import NAN_TOKEN
from inspan.kernels.cpu.library import Library, address
from inspan.kernels.sample import Draws


class Sample:
    def __init__(self, library: Library) -> None:
        self._run = library.function("sample", pointers=7, integers=3)

    def __call__(self, logits: Tensor, draws: Draws, last_tokens: Tensor) -> Tensor:
        rows, vocab = logits.shape
        tokens = torch.empty(rows, dtype=int32)
        self._run(
            address(logits, float32),
            address(draws.slots, int32),
            address(draws.keys, int32),
            address(draws.top_k, int32),
            address(draws.shaping, float32),
            address(tokens, int32),
            address(last_tokens, int32),
            rows,
            vocab,
            NAN_TOKEN,
        )
        return tokens
