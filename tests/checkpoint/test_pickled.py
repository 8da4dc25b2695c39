"""pytorch_model.bin, as torch writes it."""

import fractions
import json

import pytest
import torch

from inspan.checkpoint.weight_files import PICKLED_FILE, PICKLED_INDEX_FILE, find_tensors
from inspan.core.errors import InspanError
from inspan.model.sharding import Cut
from inspan.model.weights import Piece
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.pickled import read_pickled

BASE = torch.arange(96.0).view(8, 12)
VIEWS = {
    "whole": BASE,
    "half": BASE.half(),
    "inner": BASE[2:7, 3:9],
    "transposed": BASE.bfloat16().T,
    "vector": BASE[5],
    "gaps": BASE[::2, 1::3],
    "far apart": torch.arange(40_000.0).view(4, -1)[:, 5:11:2].T,
}


def read_back(folder, name, shape):
    """All but the first index of each dimension, as a rank would take a share."""
    source = CheckpointWeights(folder, find_tensors(folder, read_pickled), {"part": name})
    cuts = tuple(Cut(size, 1, size) for size in shape)
    out = torch.empty([cut.size for cut in cuts])
    source.fill(out, Piece("part", None, "weight", cuts))
    return out


@pytest.mark.parametrize("file", [PICKLED_FILE, "shard-1.bin"])
def test_views_of_shared_storage_are_read_in_place(tmp_path, file):
    content = {f"{name}.weight": view for name, view in VIEWS.items()} | {"none": torch.zeros(0)}
    torch.save(content, tmp_path / file)
    if file != PICKLED_FILE:
        index = {"weight_map": dict.fromkeys(content, file)}
        (tmp_path / PICKLED_INDEX_FILE).write_text(json.dumps(index))
    for name, view in VIEWS.items():
        expected = view[(slice(1, None),) * view.ndim].float()
        assert torch.equal(read_back(tmp_path, name, view.shape), expected), name


@pytest.mark.parametrize(
    "content, words",
    [
        ({"a.weight": BASE, "b": fractions.Fraction(1, 2)}, "could run code"),
        ({"state": {"a.weight": BASE}}, "not a plain table"),
    ],
)
def test_other_contents_are_refused(tmp_path, content, words):
    torch.save(content, tmp_path / PICKLED_FILE)
    with pytest.raises(InspanError, match=f"model-damaged.*{words}"):
        read_back(tmp_path, "a", BASE.shape)


def test_a_bad_archive_is_named_without_torch(tmp_path):
    path = tmp_path / PICKLED_FILE
    torch.save(VIEWS, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InspanError, match="cut short"):
        find_tensors(tmp_path)
    torch.save(VIEWS, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InspanError, match=r"before 1\.6"):
        find_tensors(tmp_path)
