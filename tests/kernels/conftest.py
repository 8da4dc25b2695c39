import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable_random_numbers():
    torch.manual_seed(0)
