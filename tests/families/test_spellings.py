"""Configs as their makers wrote them give the spec of the full one that transformers saves."""

import json

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.spec import QueryScale, RopeSpec
from inspan.families import read_spec
from inspan.families.text_part import text_tensors
from tests.families.published import GEMMA_4_26B, GEMMA_4B, MISTRAL

GEMMA = {"model_type": "gemma3_text"}
GEMMA_4 = {"model_type": "gemma4_text"}
YARN = {
    "type": "yarn",
    "factor": 48.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
DEVSTRAL = MISTRAL | {"model_type": "ministral3", "rope_theta": 1e8, "rope_scaling": YARN}
GPT_OSS = MISTRAL | {"model_type": "gpt_oss", "num_local_experts": 32, "num_experts_per_tok": 4}
MIXTRAL = GPT_OSS | {"model_type": "mixtral"}
QWEN3_MOE = GPT_OSS | {"model_type": "qwen3_moe", "moe_intermediate_size": 768}
OPT = {
    "model_type": "opt",
    "vocab_size": 50272,
    "hidden_size": 768,
    "ffn_dim": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}


def spec_of(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return read_spec(Config.of_model(folder))


@pytest.mark.parametrize(
    "values",
    [
        GEMMA_4B,
        GEMMA_4_26B,
        {"model_type": "gemma4_text", "num_kv_shared_layers": 9, "num_global_key_value_heads": 1},
        {"model_type": "gemma4_unified_text", "num_hidden_layers": 8},
        GEMMA,
        GEMMA | {"rope_theta": 5e5, "rope_local_base_freq": 2e4, "sliding_window_pattern": 3},
        MISTRAL,
        MISTRAL | {"sliding_window": None, "rope_theta": 1e6},
        DEVSTRAL | {"rope_parameters": YARN | {"rope_theta": 1e8}, "rope_scaling": None},
        {
            "model_type": "mistral3",
            "text_config": MISTRAL | {"rope_theta": 1e9, "head_dim": 128},
            "vision_config": {"model_type": "pixtral", "rope_theta": 2e4},
        },
        {
            "model_type": "idefics3",
            "text_config": {"model_type": "llama", "rms_norm_eps": 1e-5},
            "vision_config": {"image_size": 256},
        },
        {"model_type": "gpt2"},
        OPT,
        MIXTRAL,
    ],
    ids=lambda values: values["model_type"],
)
def test_sparse_and_older_configs(tmp_path, values):
    written = spec_of(tmp_path, values)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_spec(Config.of_model(tmp_path)) == written


def test_gemma_has_five_window_layers_to_each_full_one(tmp_path):
    spec = spec_of(tmp_path, GEMMA_4B)
    kinds = [(layer.mixer.window, layer.mixer.rope) for layer in spec.layers[:6]]
    assert kinds == [(1024, RopeSpec(1e4))] * 5 + [(0, RopeSpec(1e6, "linear", 8.0))]
    assert (spec.dtype, spec.tied_embeddings) == ("bfloat16", True)


@pytest.mark.parametrize("values", [GEMMA_4B | {"torch_dtype": "float16"}, GPT_OSS])
def test_bfloat16_is_chosen_where_the_config_misleads(tmp_path, values):
    assert spec_of(tmp_path, values).dtype == "bfloat16"


def test_devstral_in_the_older_spelling(tmp_path):
    mixer = spec_of(tmp_path, DEVSTRAL).layers[0].mixer
    assert (mixer.rope.theta, mixer.rope.amplitude, mixer.window) == (1e8, 1.0, 0)
    assert mixer.query_scale == QueryScale(growth=0.1, period=8192)


def test_an_original_length_beside_the_rope_wins_as_in_transformers(tmp_path):
    values = MISTRAL | {"rope_scaling": YARN, "original_max_position_embeddings": 4096}
    assert spec_of(tmp_path, values).layers[0].mixer.rope.original_length == 4096


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_is_found_under_either_prefix(prefix):
    stored = {f"{prefix}norm.weight": 1, "vision_tower.norm.weight": 2}
    assert text_tensors(stored) == {"model.norm.weight": 1}


@pytest.mark.parametrize(
    "values, words",
    [
        (GEMMA | {"final_logit_softcapping": 30.0}, "soft-capped"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA_4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA_4 | {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "sets skip"),
        (GEMMA_4 | {"per_layer_config": {"30": {"head_dim": 64}}}, "no layer"),
        (GEMMA_4 | {"num_kv_shared_layers": 26}, "cache layer 5 could share"),
        (GEMMA_4 | {"global_head_dim": 1024}, "up to 512"),
        (GEMMA_4 | {"vocab_size_per_layer_input": 9}, "leaves tokens out"),
        (GEMMA | {"layer_types": ["full_attention"]}, "1 layer_types for 26"),
        (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        (QWEN3_MOE | {"use_sliding_window": True}, "use_sliding_window"),
        (OPT | {"do_layer_norm_before": False}, "do_layer_norm_before set to false"),
        (OPT | {"word_embed_proj_dim": 512}, "another width"),
        (OPT | {"activation_function": "mish"}, "'mish'"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, values, words):
    with pytest.raises(InspanError, match=words):
        spec_of(tmp_path, values)
