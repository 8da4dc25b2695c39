"""DeepSeek V3.2 and GLM-5, with seeded random weights, through the whole engine."""

import copy

import pytest

from tests.parity import routed_models
from tests.parity.dense_families import engine, run_traffic
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    Reading,
    assert_matches,
    errors,
    layout,
    needs_gpu,
    on_the_cpu,
    worker,
)
from tests.parity.test_latent_families import GROUPED, SIZES, YARN

# With few heads ReLU makes scores of exactly zero, and transformers breaks ties in any order.
INDEXED = SIZES | {"index_topk": 24, "index_n_heads": 20, "index_head_dim": 32}
CONFIGS = {
    "deepseek_v32": INDEXED | GROUPED | {"rope_parameters": YARN, "num_hidden_layers": 2},
    "glm_moe_dsa": INDEXED | {"first_k_dense_replace": 2, "index_topk_pattern": "FFS"},
}


def saved_model(family, folder, **changes):
    return routed_models.saved_model(family, copy.deepcopy(CONFIGS[family] | changes), folder)


@on_the_cpu
def test_deepseek_v32_in_block_fp8_over_ranks(tmp_path):
    saved_model("deepseek_v32", tmp_path / "original")
    packed, model = routed_models.quantised(tmp_path / "original", tmp_path, "fp8 block")
    with engine(packed, "float32", model_impl="vllm", **layout(tp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])

    for layer in model.model.layers:  # the control: one key fewer is a different model
        layer.self_attn.indexer.index_topk -= 1
    reading = Reading(results[:1])
    assert errors(reading.engine, reading.by(model)).mean() > 10 * TOLERANCES["float32"]


@on_the_cpu
def test_glm_5_borrows_a_selection_from_the_stage_before(tmp_path):
    model = saved_model("glm_moe_dsa", tmp_path)
    with engine(tmp_path, "float32", model_impl="vllm", **layout(pp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])


def test_the_head_of_deepseek_v32_gives_the_logits_of_transformers(tmp_path):
    head = {"num_mtp_layers": 1, "mtp_layer_types": ["indexed_attention"]}
    model = saved_model(
        "deepseek_v32", tmp_path, index_topk=6, mtp_mlp_layer_types=["sparse"], **head
    )
    routed_models.assert_head_matches(tmp_path, model, routed_models.add_mtp_head(model, tmp_path))


@pytest.mark.gpu
@needs_gpu
def test_on_the_gpu(tmp_path):
    model = saved_model("glm_moe_dsa", tmp_path)
    with engine(tmp_path, "float32", model_impl="vllm") as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches(model.to(DEVICE), results, TOLERANCES["float32"])
