"""Mixtures of experts, with seeded random weights, through the whole engine."""

import pytest
import torch
import transformers

from inspan import LLM
from tests.parity.llama_like import COMMON, run_traffic
from tests.parity.support import (
    DEVICE,
    NEAR_TIES,
    TOLERANCES,
    add_noise,
    assert_matches,
    assert_matches_in,
    needs_gpu,
    on_the_cpu,
    preempting,
    preemptions,
    scored,
    worker,
)

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, **COMMON}
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(
        intermediate_size=200, num_local_experts=4, **SIZES
    ),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        intermediate_size=96,
        moe_intermediate_size=64,
        num_experts=7,
        num_experts_per_tok=3,
        mlp_only_layers=[1],
        **SIZES,
    ),
}


def saved_model(family, folder, all_active=False):
    torch.manual_seed(0)
    config = CONFIGS[family]()
    if all_active:
        config.num_experts_per_tok = config.num_local_experts
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    add_noise(model)
    model.save_pretrained(folder)
    model.set_experts_implementation("eager")
    return model.to(DEVICE)


@on_the_cpu
@pytest.mark.parametrize(
    "family, ranks",
    [
        ("qwen3_moe", {}),
        ("mixtral", {"tensor_parallel_size": 2}),
        (
            "qwen3_moe",
            {
                "tensor_parallel_size": 2,
                "pipeline_parallel_size": 2,
                "enable_expert_parallel": True,
            },
        ),
    ],
    ids=["qwen3_moe", "mixtral-tp2", "qwen3_moe-ep2-pp2"],
)
def test_on_the_cpu(family, ranks, tmp_path):
    model = saved_model(family, tmp_path)
    limits = {"max_num_batched_tokens": 200, **preempting(48), "transport": "shm"}
    with LLM(tmp_path, dtype="float32", **limits, **ranks) as llm:
        results = run_traffic(llm, rows=6)
        results += llm.generate([[row + 3] * 180 for row in range(4)], scored(20))
        assert preemptions(llm) > 0
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "family, dtype, all_active",
    [
        ("mixtral", "float32", False),
        ("mixtral", "float16", False),
        ("mixtral", "float16", True),
        ("qwen3_moe", "float32", False),
        ("qwen3_moe", "bfloat16", False),
        ("qwen3_moe", "bfloat16", True),
    ],
)
def test_on_the_gpu(family, dtype, all_active, tmp_path):
    """With every expert active there are no near ties, so no position is excused."""
    model = saved_model(family, tmp_path, all_active)
    limits = {"max_num_batched_tokens": 400, "num_gpu_blocks_override": 2000, "max_num_seqs": 64}
    with LLM(tmp_path, dtype=dtype, **limits) as llm:
        assert worker(llm).graphs
        results = run_traffic(llm, rows=40)
    assert_matches_in(dtype, model, results, outliers=0 if all_active else NEAR_TIES)
