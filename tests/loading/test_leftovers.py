"""Stored tensors that the config does not call for, and files that change under a server."""

import os

import pytest
import torch

from inspan.checkpoint.stamps import require_unchanged, stamp_files
from inspan.checkpoint.weight_files import find_tensors
from inspan.core.errors import InspanError
from inspan.model.sharding import Cut
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.loading.support import noise, saved, scheme_of, weights_of
from tests.loading.writers import FORMATS, save

NAMES = {
    "embedding": "embed",
    "head": "head",
    "up": "layers.{layer}.up",
    "down": "layers.{layer}.experts.{expert}.down",
}
ONES, ZEROS = torch.ones(4), torch.zeros(4)


def notes_of_first_rank(folder, extra):
    """It holds one of two layers, and one of two experts."""
    stored = {
        f"{module.format(layer=layer, expert=expert)}.weight": torch.ones(4, 4)
        for module in NAMES.values()
        for layer in range(2)
        for expert in range(2)
    }
    save(folder, stored | {name: tensor.clone() for name, tensor in extra.items()})
    source = CheckpointWeights(folder, find_tensors(folder), NAMES)
    assert not source.has_own_head()
    weights = Weights(source, torch.float32, torch.device("meta"), layer=0)
    weights.matrix("up", 4, 4)
    weights.by_expert(Cut(2, 0, 1), {"down": 4}, 4)
    notes = []
    source.account(2, notes.append)
    return notes


@pytest.mark.parametrize(
    "name",
    ["layers.0.up.bias", "layers.0.q_norm.weight", "layers.0.experts.1.down.lora_A", "head.bias"],
)
def test_a_part_of_the_model_is_never_dropped(name, tmp_path):
    with pytest.raises(InspanError, match=f"model-damaged.*{name}"):
        notes_of_first_rank(tmp_path, {name: ONES})


def test_what_changes_nothing_passes_and_other_layers_and_heads_are_named(tmp_path):
    idle = {"layers.0.up.bias": ZEROS, "layers.0.rotary_emb.inv_freq": ONES}
    assert notes_of_first_rank(tmp_path, idle) == []
    (note,) = notes_of_first_rank(tmp_path, {"layers.2.up.weight": ONES, "score.weight": ONES})
    assert "2 stored tensors unused" in note


@pytest.mark.parametrize("last", ["bias", "pre_quant_scale"])
def test_a_tensor_beside_a_quantised_matrix(last, tmp_path):
    config, write = FORMATS["AWQ"]
    stored = write(noise(32, 256))[0] | {last: torch.ones(32)}
    weights = weights_of(saved(tmp_path, {"a": stored}), scheme_of(config))
    weights.matrix("a", 32, 256)
    with pytest.raises(InspanError, match=f"a.{last}"):
        weights.source.account(0, print)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_head_is_its_own_if_one_value_differs(dtype, tmp_path):
    table = noise(9000, 256).bfloat16()
    head = table.to(dtype, copy=True)
    for differs in (False, True):
        head[-1, -1] += differs
        save(tmp_path, {"embed.weight": table, "head.weight": head})
        assert CheckpointWeights(tmp_path, find_tensors(tmp_path), NAMES).has_own_head() == differs


def test_a_changed_file_is_noticed_and_an_unchanged_one_is_not_read_again(tmp_path, monkeypatch):
    small, large = tmp_path / "small", tmp_path / "large"
    small.write_bytes(b"a")
    large.write_bytes(bytes(9 << 20))
    os.utime(large, (0, 0))
    stamps = stamp_files([small, large])
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        require_unchanged(stamps)
    small.write_bytes(b"a")
    require_unchanged(stamps)
    large.write_bytes(bytes((9 << 20) - 1) + b"\1")  # past any sample
    with pytest.raises(InspanError, match="large was changed"):
        require_unchanged(stamps)
    large.write_bytes(b"\1" * (9 << 20))
    os.utime(large, (0, 0))
    with pytest.raises(InspanError, match="large was changed"):
        require_unchanged(stamps)
    small.unlink()
    with pytest.raises(InspanError, match="small was changed or removed"):
        require_unchanged(stamps)
