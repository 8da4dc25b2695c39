"""The families with latent attention, with seeded random weights, through the whole engine."""

import copy
import json

import pytest
import torch
import transformers

from tests.parity import routed_models
from tests.parity.dense_families import SHAPE, engine, run_traffic
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    Reading,
    add_noise,
    assert_matches,
    assert_matches_in,
    errors,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)

SIZES = SHAPE | {
    "num_key_value_heads": 4,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "kv_lora_rank": 160,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
GROUPED = {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
YARN = {
    "rope_type": "yarn",
    "factor": 10.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
CONFIGS = {
    "deepseek_v2": SIZES
    | GROUPED
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "rope_parameters": YARN},
    "deepseek_v3": SIZES | GROUPED | {"rope_parameters": YARN},
    # The latents' norms must not follow rms_norm_eps.
    "glm4_moe_lite": SIZES | {"rms_norm_eps": 0.05, "rope_interleave": False},
}


def saved_model(family, folder, **changes):
    values = copy.deepcopy(CONFIGS[family] | changes)  # transformers writes into them
    return routed_models.saved_model(family, values, folder)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@on_the_cpu
def test_deepseek_v2_over_ranks(tmp_path):
    model = saved_model("deepseek_v2", tmp_path)
    with engine(tmp_path, "float32", model_impl="vllm", **layout(tp=2, pp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])


@on_the_cpu
def test_deepseek_v3_in_block_fp8_as_kimi_k2(tmp_path):
    """Ranks' heads end inside a block of scales, and so does the rotary key."""
    saved_model("deepseek_v3", tmp_path / "original")
    packed, model = routed_models.quantised(tmp_path / "original", tmp_path, "fp8 block")
    change_config(packed, model_type="kimi_k2", num_nextn_predict_layers=0)
    with engine(packed, "float32", **layout(tp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])


@on_the_cpu
@pytest.mark.skipif(not hasattr(transformers, "Kimi_K25Config"), reason="transformers lacks it")
def test_kimi_k25_is_served_as_text(tmp_path, capfd):
    torch.manual_seed(0)
    tower = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=copy.deepcopy(CONFIGS["deepseek_v3"]) | {"num_mtp_layers": 0},
        vision_config=tower | {"intermediate_size": 32},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config).eval()
    add_noise(model)
    model.save_pretrained(tmp_path)
    model.set_experts_implementation("eager")
    change_config(tmp_path, architectures=["KimiK25ForConditionalGeneration"])
    with engine(tmp_path, "float32", model_impl="vllm") as llm:
        results = llm.generate([list(range(3, 100)), [7, 8]], scored(6))
    assert_matches(model, results, TOLERANCES["float32"])
    said = capfd.readouterr().err
    assert "Only text is served" in said and "unused" not in said


@on_the_cpu
def test_glm4_moe_lite_while_its_head_drafts(tmp_path, capfd):
    model = saved_model("glm4_moe_lite", tmp_path)
    routed_models.add_mtp_head(saved_model("deepseek_v3", tmp_path / "like"), tmp_path)
    change_config(tmp_path, num_nextn_predict_layers=1)
    drafts = {"num_speculative_tokens": 3}
    with engine(tmp_path, "float32", model_impl="vllm", speculative_config=drafts) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    said = capfd.readouterr().err
    assert "from the MTP head" in said and "without the MTP" not in said and "unused" not in said


def test_the_head_of_deepseek_v3_gives_the_logits_of_transformers(tmp_path):
    model = saved_model("deepseek_v3", tmp_path)
    routed_models.assert_head_matches(tmp_path, model, routed_models.add_mtp_head(model, tmp_path))


@on_the_cpu
def test_an_fp8_cache_loses_little(tmp_path):
    model = saved_model("deepseek_v3", tmp_path, first_k_dense_replace=3)
    with engine(tmp_path, "float32", model_impl="vllm", kv_cache_dtype="fp8") as llm:
        reading = Reading(llm.generate([list(range(3, 100))], scored(20)))
    assert TOLERANCES["float32"] < errors(reading.engine, reading.by(model)).mean() < 0.1


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family, dtype", [("deepseek_v3", "float32"), ("deepseek_v2", "bfloat16")])
def test_on_the_gpu(family, dtype, tmp_path):
    """In 16 bits every expert is active, since rounding turns a near tie into another choice."""
    changes = {} if dtype == "float32" else {"num_experts_per_tok": 8, "topk_method": "greedy"}
    model = saved_model(family, tmp_path, **changes)
    with engine(tmp_path, dtype, model_impl="vllm") as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches_in(dtype, model.to(DEVICE), results)
