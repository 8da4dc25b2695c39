import torch
from torch import bfloat16, float16, float32

from inspan.core.step import NAN_TOKEN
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
def test_sources_are_tokens_or_the_last_token_of_a_slot(vocab, width, stored, dtype):
    table = normal(vocab, width, dtype=stored)
    sources, last_tokens = ints([0, vocab - 1, -1, -3, -2, 7]), ints([11, NAN_TOKEN, vocab - 2])
    expected = table[[0, vocab - 1, 11, vocab - 2, 0, 7]].to(dtype)
    for look_up in (embed.embed, embed.reference):
        actual = look_up(sources, last_tokens, table, dtype)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
