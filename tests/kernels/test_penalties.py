import math

import pytest
import torch

from inspan.kernels.sampling import penalties
from tests.kernels.support import assert_close, floats, gpu_only, ints, normal, runs_kernel


@runs_kernel
@pytest.mark.parametrize("vocab", [50, 4100, gpu_only(128256)])
def test_kernel_matches_reference(vocab):
    logits = normal(5, vocab, scale=4)
    logits[:, ::7] = -math.inf
    history = ints(torch.randint(6, (4, vocab))).short()
    strengths = floats([[1.3, 0, 0], [1, 0.5, -0.25], [0.8, -1, 2]])
    arguments = (
        ints([4, 0, 2]),
        ints([1, 3, 0]),
        strengths,
        ints([[-1, -1], [3, 3], [8, -1]]),
        history,
    )
    expected = logits.clone()
    penalties.reference(expected, *arguments)
    penalties.apply_penalties(logits, *arguments)
    assert_close(logits, expected)


def test_repetition_matches_transformers():
    transformers = pytest.importorskip("transformers")
    logits, prompt, output = normal(1, 20), [1, 2, 3, 4, 5], [5, 6, 6, 7, 8, 9]
    history = 2 * ints(output).bincount(minlength=20).int()[None]
    history[0, prompt] |= 1
    process = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    expected = process(ints([prompt + output]).long(), logits.clone())
    penalties.reference(logits, ints([0]), ints([0]), floats([[1.5, 0, 0]]), ints([[-1]]), history)
    assert_close(logits, expected)


def test_frequency_and_presence_count_only_the_output():
    logits = floats([[1, 1, 1, 1, 1]])
    history = ints([[0, 1, 0, 4, 5]])
    penalties.reference(
        logits, ints([0]), ints([0]), floats([[1, 0.5, 2]]), ints([[2, 3, -1]]), history
    )
    assert logits.tolist() == [[1, 1, -1.5, -2.5, -2]]
