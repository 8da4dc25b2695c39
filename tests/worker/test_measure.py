"""What a rank tells the engine of a model's bytes, against the checkpoint's."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from inspan.core.protocol.pools import StepLimits
from inspan.core.settings import Settings
from inspan.front.model.served_model import spec_of_config
from inspan.kernels.suite import REFERENCE
from inspan.worker.device import Device
from inspan.worker.start import measure

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 48}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "tied", "head"),
    [("ForCausalLM", False, 48 * 32 * 4), ("ForCausalLM", True, None), ("Model", False, 0)],
)
def test_the_parts_add_up_to_the_model(kind, tied, head, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_TIMED_BYTES", 1)
    monkeypatch.setattr(measure, "_TIMED_SECONDS", 0)
    config = transformers.Qwen3Config(**SIZES, **HEADS, tie_word_embeddings=tied)
    (model := getattr(transformers, f"Qwen3{kind}")(config)).save_pretrained(tmp_path)
    settings = Settings(model=str(tmp_path), runner="pooling" if kind == "Model" else "auto")
    load = Mock(settings=settings, **{"model.folder": tmp_path})
    load.model.spec = spec_of_config(settings, tmp_path)
    device = Device(torch.device("cpu"), "CPU", 1, REFERENCE, "float32")
    found = measure.measure(load, device, StepLimits(64, 1, 64, 16), lambda: None)
    blocks = [block for layer in found.layers for block in layer]
    held = found.embedding + (found.head or 0) + sum(block.held for block in blocks)
    assert (
        held
        == sum(weight.nbytes for weight in model.parameters()) - model.base_model.norm.weight.nbytes
    )
    assert found.head == head and found.bytes_per_second > 0
    assert [(block.cached, block.heads) for block in blocks if block.cached] == [
        (2 * 2 * 8 * 4, 2)
    ] * 2
