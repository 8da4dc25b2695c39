import itertools

from torch import bfloat16, float16, float32

from inspan.kernels.attention.text_attention import TextSpans, reference, text_attention
from tests.kernels.support import assert_close, cases, gpu_only, ints, normal, runs_kernel


@runs_kernel
@cases(
    "lengths, head_size, dtype",
    [
        ([1, 35, 2], 26, float32),
        ([70, 3], 32, float16),
        gpu_only([512, 1, 64, 8192, 129], 64, float16),
        gpu_only([300] * 40, 32, bfloat16),
    ],
)
def test_kernel_matches_reference(lengths, head_size, dtype):
    spans = TextSpans(ints([0, *itertools.accumulate(lengths[:-1])]), ints(lengths), lengths)
    qkv = normal(sum(lengths), 3, 2, head_size, dtype=dtype)
    assert_close(text_attention(*qkv.unbind(1), spans), reference(*qkv.float().unbind(1), spans))
