"""Tables of n-grams, read where they lie."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from inspan.checkpoint.layouts import open_checkpoint
from inspan.cli.doctor.model import _size_here
from inspan.core.errors import InspanError
from inspan.core.model.spec import NgramsSpec
from inspan.families import qwen4
from inspan.worker.loading import ngram_tables
from inspan.worker.loading.checkpoint import CheckpointWeights

MODULE, SPEC = "model.layers.0.ple.ple_embedding", NgramsSpec(3, 2, 20, 4, 0)
ROWS = torch.arange(7000.0).view(700, 10)
SHARDS = {f"ngram_embedding.shard_{n}.weight": rows for n, rows in enumerate(ROWS.split(60))}


def opened(folder, shards=SHARDS, sizes=(337, 347)):
    hashes = {"layer_multipliers": [3, 5, 7], "ngram_heads_offsets": [0, 337]}
    hashes["ngram_heads_vocab_sizes"] = sizes
    tensors = shards | {name: torch.tensor(values) for name, values in hashes.items()}
    (folder / "config.json").write_text("{}")
    own = {f"{MODULE}.{name}": tensor.clone() for name, tensor in tensors.items()}
    save_file(own, folder / "model.safetensors")
    arranged = qwen4.arrange(open_checkpoint(folder).tensors())
    return CheckpointWeights(folder, arranged, qwen4.WEIGHT_NAMES).ngram_table(0, SPEC)


@pytest.mark.parametrize("shards", [SHARDS, {"ngram_embedding.weight": ROWS}])
def test_rows_come_from_any_shard_and_take_no_room(shards, tmp_path):
    table = opened(tmp_path, shards)
    for rows in (np.array([699, 0, 60, 59, 60]), np.random.default_rng(0).integers(700, size=900)):
        assert (table.read(rows).view(np.float32) == ROWS.numpy()[rows]).all()
    assert _size_here(tmp_path) == (tmp_path / "model.safetensors").stat().st_size - ROWS.nbytes


def test_a_file_may_be_deleted_but_not_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(ngram_tables, "_CHECK_SECONDS", 0)
    table, path = opened(tmp_path), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        path.unlink()
        assert table.read(np.array([1])).view(np.float32)[0, 0] == 10
        os.truncate(file.fileno(), 0)
    with pytest.raises(InspanError, match="was written to"):
        table.read(np.array([1]))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"sizes": (337, 364)}, "past the 700 rows"),
        ({"shards": {k: v for k, v in SHARDS.items() if "_3." not in k}}, "past the 180 rows"),
        ({"shards": {"ngram_embedding.weight": ROWS[:, :5]}}, "rows of 10 values"),
        ({"shards": {"ngram_embedding.weight": ROWS.byte()}}, "quantised in a way"),
        ({"shards": {"ngram_embedding.weight": ROWS.to(torch.float8_e4m3fn)}}, "weight_scale"),
        ({"shards": SHARDS | {"ngram_embedding.shard_0.weight_scale": ROWS[0]}}, "quantised in a"),
    ],
)
def test_a_table_that_would_be_read_wrongly_is_refused(changes, words, tmp_path):
    with pytest.raises(InspanError, match=words):
        opened(tmp_path, **changes)
