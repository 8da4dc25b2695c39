import pytest
import torch

from tests.kernels.delta_cases import DECODING, MIXED, Case, token_count


@pytest.mark.parametrize("sizes", [(2, 6, 128, 128, 4), (3, 3, 12, 21, 3), (1, 2, 8, 8, 1)])
@pytest.mark.parametrize("rows, padding", [(DECODING, 2), (MIXED, 0)])
def test_matches_the_reference(kernels, sizes, rows, padding):
    case = Case(*sizes)
    inputs = case.inputs(token_count(rows) + padding)
    case.assert_matches_reference(kernels.delta_net, inputs, rows, 1e-4, padding)


@pytest.mark.parametrize(
    "sizes, drafts", [((2, 6, 128, 128, 4), 3), ((3, 3, 12, 21, 3), 7), ((1, 2, 8, 8, 1), 31)]
)
def test_drafts_are_taken_back(kernels, sizes, drafts):
    Case(*sizes).assert_takes_drafts_back(kernels.delta_net, drafts, torch.float32, 2e-4, steps=12)
