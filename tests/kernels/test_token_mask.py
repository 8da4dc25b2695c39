import pytest
import torch

from inspan.kernels.sampling import token_mask
from tests.kernels.support import gpu_only, ints, normal, runs_kernel


@pytest.mark.parametrize("vocab", [50, 4100])
def test_reference_matches_llguidance(vocab):
    theirs = pytest.importorskip("llguidance.numpy")
    logits, rows, choices, masks = case(vocab)
    expected = logits.cpu().numpy().copy()
    for row, choice in zip(rows.tolist(), choices.tolist(), strict=True):
        theirs.apply_token_bitmask_inplace(expected[row], masks[choice].cpu().numpy())
    token_mask.reference(logits, rows, choices, masks)
    assert logits.tolist() == expected.tolist()


@runs_kernel
@pytest.mark.parametrize("vocab", [50, 4100, gpu_only(151936)])
def test_kernel_matches_reference(vocab):
    logits, *arguments = case(vocab)
    expected = logits.clone()
    token_mask.reference(expected, *arguments)
    token_mask.apply_masks(logits, *arguments)
    assert torch.equal(logits, expected)


def case(vocab):
    masks = ints(torch.randint(-(2**31), 2**31, (2, token_mask.mask_words(vocab))))
    return normal(5, vocab), ints([4, 0, 2]), ints([1, 0, 1]), masks
