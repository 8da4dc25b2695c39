import pytest

from tests.kernels.delta_cases import DECODING, MIXED, Case, token_count


@pytest.mark.parametrize("sizes", [(2, 6, 128, 128, 4), (3, 3, 12, 21, 3), (1, 2, 8, 8, 1)])
@pytest.mark.parametrize("rows, padding", [(DECODING, 2), (MIXED, 0)])
def test_matches_the_reference(kernels, sizes, rows, padding):
    case = Case(*sizes)
    inputs = case.inputs(token_count(rows) + padding)
    case.assert_matches_reference(kernels.delta_net, inputs, rows, 1e-4, padding)
