"""Each module has CASES: names, and functions that launch kernels on real models' shapes.

Code for fp8 differs even between cards of one kind, so a case that has any needs "fp8" in its name.
AMD's compiler treats tensors over 2 GiB apart. On AMD's cards only a case with "fp8" or "float32"
may spill. One with "the loop" must unpack in few instructions, and one token's product may use
shared memory only with "shared scales".
"""

import torch


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")
