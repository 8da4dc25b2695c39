"""The configs of the families with latent attention."""

import json
from pathlib import Path

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.spec import ExpertsSpec
from inspan.families import read_spec
from inspan.families.foreign_keys import unread_keys

V2_LITE = json.loads(
    (Path(__file__).parents[2] / "benchmarks/shapes/deepseek-v2-lite/config.json").read_text()
)
SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


def spec_of(values):
    return read_spec(Config(Path("config.json"), values))


def test_deepseek_v2_lite_as_published():
    config = Config(Path("config.json"), V2_LITE)
    first, second, *_ = read_spec(config).layers
    assert (first.mixer.query_rank, first.mixer.rope.amplitude) == (0, 1.0)
    assert first.mixer.score_scale == pytest.approx(0.114721, rel=1e-5)
    assert [isinstance(one.feed_forward, ExpertsSpec) for one in (first, second)] == [False, True]
    assert not unread_keys(config)


@pytest.mark.parametrize(
    "family", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"]
)
def test_a_sparse_config_gets_the_defaults_of_transformers(family):
    given = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}
    whole = transformers.AutoConfig.for_model(family, **given).to_dict()
    sparse = {key: whole[key] for key in whole if key in SIZES or "intermediate" in key}
    config = Config(Path("config.json"), whole)
    assert spec_of(sparse | given).layers == read_spec(config).layers
    assert not unread_keys(config)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"norm_topk_prob": True}, "norm_topk_prob"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank above 512"),
        ({"num_key_value_heads": 4}, "fewer KV heads"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(changes, words):
    with pytest.raises(InspanError, match=words):
        spec_of(V2_LITE | changes)


GLM_5 = V2_LITE | {"model_type": "glm_moe_dsa", "architectures": None, "q_lora_rank": 2048}
GLM_5 |= {"scoring_func": None, "topk_method": None}


def test_glm_5_borrows_selections_where_transformers_does():
    periods = {"index_topk_freq": 4, "index_skip_topk_offset": 3, "num_hidden_layers": 9}
    types = transformers.GlmMoeDsaConfig(**periods).indexer_types
    spec = spec_of(GLM_5 | periods | {"num_nextn_predict_layers": 1})
    assert [one.mixer.borrows_selection for one in spec.layers] == [t == "shared" for t in types]
    assert spec.layers[-1].mixer.borrows_selection and not spec.mtp_layer.mixer.borrows_selection


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"index_topk_pattern": "S" + "F" * 26}, "full first"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"index_n_heads": 128}, "128 heads"),
        ({"index_head_dim": 32}, "64 of the indexer's 32"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_an_indexer_that_would_run_wrongly_is_refused(changes, words):
    with pytest.raises(InspanError, match=words):
        spec_of(GLM_5 | changes)
