"""The configs of Qwen4's families."""

import json
from pathlib import Path

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.spec import IndexerSpec, NgramsSpec
from inspan.core.protocol.messages import Model, Opened
from inspan.core.settings import Settings
from inspan.families import read_spec
from inspan.families.foreign_keys import unread_keys
from inspan.scheduler.sizing import step_limits

FLASH_NEXT = json.loads(
    (Path(__file__).parents[2] / "benchmarks/shapes/qwen3.8-flash-next-cut/config.json").read_text()
)


def test_flash_next():
    head = {"mtp_num_hidden_layers": 1, "mtp": {"hybrid": True}, "split_ngram_parts": 128}
    spec = read_spec(config := Config(Path("config.json"), FLASH_NEXT | head))
    assert spec.layers[1].before[0] == NgramsSpec(3, 16, 2560, 4, FLASH_NEXT["eos_token_id"])
    assert [len(layer.before) for layer in spec.layers[:3]] == [1, 2, 1]
    assert spec.layers[0].mixer.sigmoid_gate and spec.mtp_layer == spec.layers[3]
    assert spec.layers[3].mixer.indexer == IndexerSpec(4, 128, 2048, 4)
    assert not unread_keys(config)


@pytest.mark.parametrize("name", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_every_spelling_of_its_layers(name):
    listed = FLASH_NEXT | {"layer_types": (["linear_attention"] * 3 + [name]) * 3}
    path = Path("config.json")
    assert read_spec(Config(path, listed)) == read_spec(Config(path, FLASH_NEXT))


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text"])
def test_a_sparse_config_gets_the_defaults_of_transformers(family):
    whole = transformers.AutoConfig.for_model(family).to_dict()
    sparse = {key: whole[key] for key in whole if not key.startswith(("hc_", "index", "layer_t"))}
    config = Config(Path("config.json"), whole)
    assert read_spec(Config(config.path, sparse)) == read_spec(config)
    assert not unread_keys(config)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"hc_count": 1}, "hc_count of 1"),
        ({"indexer_kv_heads": 2}, "more than one key head"),
        ({"indexer_budget": 2047}, "2047 tokens in groups of 4"),
        ({"output_gate_type": "relu"}, "output gate 'relu'"),
        ({"ple_layer_ids": [13]}, "n-gram settings"),
        ({"ngram_size": 1}, "n-gram settings"),
        ({"eos_token_id": None}, "eos_token_id"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(changes, words):
    with pytest.raises(InspanError, match=words):
        read_spec(Config(Path("config.json"), FLASH_NEXT | changes))


def test_a_step_fits_a_launch():
    model = Model("", read_spec(Config(Path("config.json"), FLASH_NEXT)))
    asked, said = Settings(model="", max_num_batched_tokens=131072), []
    limits = step_limits(asked, model, [Opened("bfloat16", "discrete", 1 << 36, True)], said.append)
    assert limits.max_num_batched_tokens == 32768 and "tokens 32768" in said[0]
