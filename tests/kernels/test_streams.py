"""The kernels of several streams against their references, and the convolution against torch's."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels.norm import Norm
from inspan.kernels.streams import add, dilated, mix
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel


@runs_kernel
@cases(
    "count, hidden, parts, dtype",
    [(3, 40, (2,), float32), (4, 600, (), float16), gpu_only(4, 2560, (), bfloat16)],
)
def test_adding_and_mixing(count, hidden, parts, dtype):
    ours, width = normal(2, count, hidden, dtype=dtype), count * hidden
    total, pending = normal(2, hidden, dtype=dtype), normal(*parts, 2, hidden, dtype=dtype)
    logits, norm = normal(2, count, count), Norm(normal(width, dtype=dtype), 1e-2, plus_one=True)
    theirs, sharing = ours.float().clone(), normal(count, width, dtype=dtype, scale=width**-0.5)
    normed, made = add.add_to_streams(ours, add.Output(total, pending, logits), norm, sharing)
    add.reference(theirs, add.Output(total.float(), pending.float(), logits), None, None)
    assert_close(ours, theirs)
    expected = add.reference(ours.float(), None, norm, sharing)
    assert_close(normed, expected[0])
    assert_close(made.sum(1), expected[1].sum(1))

    gates = normal(2, width, dtype=dtype)
    mixed, zeros = mix.mix_streams(normed, gates, count)
    assert_close(mixed, mix.reference(normed.float(), gates, count)[0])
    assert not zeros.any()


@runs_kernel
@pytest.mark.parametrize("convolve", [dilated.reference, dilated.convolve_dilated])
def test_the_convolution_takes_drafts_back(convolve):
    """Each row is (first position, tokens, how many of them hold). A neighbour shares the steps."""
    weights, inputs = dilated.Dilated(normal(3, 5), 2), normal(16, 5)
    rings = torch.full((2, *weights.ring_shape(2)), math.nan, device=DEVICE)
    padded = torch.nn.functional.pad(inputs.T, (weights.reach, 0))
    expected = torch.nn.functional.conv1d(
        padded.double(), weights.filters.T[:, None].double(), dilation=2, groups=5
    ).T
    rows = [(0, 1, 1), (1, 9, 9), (10, 3, 1), (11, 3, 2), (13, 1, 1)]
    for turn, (start, count, held) in enumerate(rows):
        step = make_step([(0, turn, 1), (1, start, count)], DEVICE, padding=1)
        given = normal(count + 2, 5)
        given[1 : 1 + held] = inputs[start : start + held]
        out = convolve(given, weights, rings, ints([[1], [0]]), step)
        assert_close(out[1 : 1 + held], expected[start : start + held])
