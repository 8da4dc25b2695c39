import torch
from torch import bfloat16, float16, float32

from inspan.kernels import embed
from tests.kernels.support import cases, gpu_only, ints, normal, runs_kernel


@runs_kernel
@cases(
    "vocab, width, stored, dtype",
    [
        (50, 72, float32, float32),
        (50, 1100, float16, float16),
        (50, 72, float16, float32),
        gpu_only(128256, 4096, bfloat16, bfloat16),
    ],
)
def test_a_token_outside_the_table_gives_zeros(vocab, width, stored, dtype):
    table = normal(vocab, width, dtype=stored)
    expected = table[[0, 0, vocab - 1, 7, 0]].to(dtype)
    expected[[0, 4]] = 0
    for look_up in (embed.embed, embed.reference):
        actual = look_up(ints([9, 10, vocab + 9, 17, vocab + 10]), table, dtype, 10)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
