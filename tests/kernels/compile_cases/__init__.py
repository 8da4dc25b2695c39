"""Each module has CASES: names, and functions that launch kernels on real models' shapes."""

import torch


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")
