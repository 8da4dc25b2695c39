"""Keys that no family reads, and --hf-overrides."""

import json
from pathlib import Path

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.families import FAMILIES, read_spec
from inspan.families.foreign_keys import unread_keys
from inspan.front.model.served_model import open_model
from tests.families.published import GEMMA_4_26B, GEMMA_4B, MISTRAL, QWEN_9B, QWEN_35B_A3B

QWEN2 = MISTRAL | {"model_type": "qwen2", "max_position_embeddings": 1010000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def start(tmp_path):
    def start(values, **settings):
        (tmp_path / "config.json").write_text(json.dumps(values))
        settings |= {"load_format": "dummy", "skip_tokenizer_init": True}
        notes = []
        return open_model(Settings(model=str(tmp_path), **settings), notes.append).spec, notes

    return start


# transformers has no class for the first, and the second's defaults are no whole model.
@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"kimi_k2", "deepseek_v2"}))
def test_every_key_that_transformers_declares_is_read_or_harmless(model_type):
    # GLM's defaults give heads of 42, and half of that cannot be turned in pairs.
    head = {"head_dim": 128} if model_type == "glm4_moe" else {}
    values = transformers.AutoConfig.for_model(model_type, **head).to_dict()
    config = Config(Path("config.json"), values)
    read_spec(config.changed(vision_config=None))
    assert unread_keys(config) == []


@pytest.mark.parametrize("impl", ["auto", "transformers"])
@pytest.mark.parametrize(
    "key, value",
    [("is_causal", False), ("logit_scale", 0.5), ("per_layer_config", {"0": {"skip": ["mlp"]}})],
)
def test_a_key_that_would_change_the_result_is_refused(start, impl, key, value):
    with pytest.raises(InspanError, match=f"model-unsupported.*{key}"):
        start(QWEN2 | {key: value}, model_impl=impl)
    assert start(QWEN2 | {key: value}, hf_overrides={key: None}) == start(QWEN2)


def test_dual_chunk_attention_is_served_only_where_it_is_ordinary_attention(start):
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    values = QWEN2 | {"dual_chunk_attention_config": chunks}
    spec, (note,) = start(values)
    assert spec.max_length == 253952 and "253,952" in note
    with pytest.raises(InspanError, match="at most 253952"):
        start(values, max_model_len=300000)


def test_unified_gemma_4_says_that_it_serves_only_text(start):
    unified = GEMMA_4_26B | {"model_type": "gemma4_unified", "architectures": None}
    spec, (note,) = start(unified)
    assert note.startswith("Only text is served")
    assert start(unified, language_model_only=True) == (spec, [])


def test_stages_cannot_part_a_layer_from_the_cache_that_it_borrows(start):
    values = {"model_type": "gemma4_text", "num_hidden_layers": 42, "num_kv_shared_layers": 18}
    assert start(values, pipeline_parallel_size=23)[0].layers[41].mixer.lender == 23
    with pytest.raises(InspanError, match=r"(?s)share a cache.*Lower it to 23"):
        start(values, pipeline_parallel_size=24)
    with pytest.raises(InspanError, match="only the first stage has them"):
        start(GEMMA_4_26B | {"text_config": values}, pipeline_parallel_size=2)


def test_unknown_keys_are_named(start):
    values = {"model_type": "qwen3_5", "text_config": QWEN_9B | {"residual_gain": 2, "off": False}}
    (note,) = start(values, hf_overrides={"rope_scalling": YARN})[1]
    assert note.endswith("residual_gain, rope_scalling.")


def test_a_mistral_that_lists_only_full_layers_has_no_window(start, tmp_path):
    spec, _ = start(MISTRAL | {"sliding_window": 64, "layer_types": ["full_attention"] * 2})
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == "ministral"
    assert not any(layer.mixer.window for layer in spec.layers)


def test_a_text_model_that_kept_the_whole_models_class(start):
    named = QWEN_35B_A3B | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    assert start(named) == start(QWEN_35B_A3B)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 1e6, "rope_scaling": None},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}},
    ],
)
def test_rope_is_overridden_in_either_spelling_and_keeps_its_base(start, stored, key):
    edited = start(QWEN2 | {"rope_parameters": YARN | {"rope_theta": 1e6}})
    assert start(QWEN2 | stored, hf_overrides={key: YARN}) == edited
    spec, _ = start(QWEN2 | stored, hf_overrides={"rope_theta": 5.0})
    assert spec.layers[0].mixer.rope.theta == 5


@pytest.mark.parametrize("nest", [lambda text: {"text_config": text}, dict])
def test_overrides_reach_the_text_model_of_one_that_takes_images(start, nest):
    whole = {"model_type": "qwen3_5", "text_config": QWEN_9B}
    edited = whole | {
        "text_config": QWEN_9B | {"rope_parameters": QWEN_9B["rope_parameters"] | YARN}
    }
    assert start(whole, hf_overrides=nest({"rope_parameters": YARN})) == start(edited)
    saved = transformers.Gemma3Config.from_dict(GEMMA_4B).to_dict()
    for gemma in (GEMMA_4B, saved):
        changes = nest({"rope_scaling": YARN})
        layers = start(gemma, hf_overrides=changes, language_model_only=True)[0].layers
        ropes = [(layer.mixer.rope.scaling, layer.mixer.rope.theta) for layer in layers[4:6]]
        assert ropes == [("default", 1e4), ("yarn", 1e6)]


def test_a_bad_override_is_blamed(start):
    with pytest.raises(InspanError, match="with --hf-overrides has a bad 'vocab_size'"):
        start(QWEN2, hf_overrides={"vocab_size": "many"})


def test_a_quantisers_own_file_is_read_before_the_weights(start, tmp_path):
    def beside(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        try:
            return start(QWEN2)[0].quantisation
        finally:
            (tmp_path / name).unlink()

    with pytest.raises(InspanError, match=r"model-unsupported.*W4A8_AWQ"):
        beside("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}})
    fp8 = beside("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert fp8.rules[0].format == "fp8" and fp8.rules[0].static_inputs
    assert beside("hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": "FP8"}}) is None
    assert beside("quantize_config.json", {"bits": 8, "group_size": 32}).rules[0].bits == 8
    assert beside("quant_config.json", {"w_bit": 4, "q_group_size": 64}).method == "awq"
