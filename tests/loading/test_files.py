"""A tensor that is large enough for several threads to read it."""

import os

import pytest
import torch
from safetensors.torch import save_file

from inspan.checkpoint.weight_files import find_tensors
from inspan.core.errors import InspanError
from inspan.model.sharding import Cut
from inspan.worker.loading.files import Files
from inspan.worker.loading.pickled import read_pickled
from tests.parity.support import needs_gpu

ROWS, COLUMNS = 20_001, 1001


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
def test_every_share_lands_in_its_place_or_the_file_is_refused(device, tmp_path):
    values = torch.arange(ROWS * COLUMNS, dtype=torch.int32).view(ROWS, COLUMNS)
    save_file({"weight": values}, path := tmp_path / "model.safetensors")
    stored, files = find_tensors(tmp_path, read_pickled)["weight"], Files()
    found = files.read(stored, torch.device(device), Cut(ROWS, 7, ROWS), Cut(COLUMNS, 3, 900))
    assert torch.equal(found.cpu(), values[7:, 3:900])

    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InspanError, match="became shorter"):
        files.read(stored, torch.device(device))
