import pytest
import torch

from inspan.kernels.move_pages import Planes, move_pages, move_pages_reference
from tests.kernels.support import DEVICE, normal, runs_kernel


@runs_kernel
@pytest.mark.parametrize("move", [move_pages, move_pages_reference])
@pytest.mark.parametrize("last", [(3, 2), (3,)], ids=["words", "bytes"])
def test_pages_cross_a_stage_whole_and_change_no_others(move, last):
    stack = normal(2, 5, 4100)
    tensors = [*stack, normal(5, 0), normal(5, *last, dtype=torch.float16)]
    before, planes = [tensor.clone() for tensor in tensors], Planes(tensors)
    stage = torch.zeros(2, planes.page_bytes, dtype=torch.uint8, device=DEVICE)
    move(planes, torch.tensor([4, 1], device=DEVICE), stage, True)
    own = [tensor[4].flatten().view(torch.uint8) for tensor in before if tensor.numel()]
    assert torch.equal(stage[0], torch.cat(own))
    move(planes, torch.tensor([0, 3], device=DEVICE), stage, False)
    for tensor, old in zip(tensors, before, strict=True):
        assert torch.equal(tensor, old[[4, 1, 2, 1, 4]])
