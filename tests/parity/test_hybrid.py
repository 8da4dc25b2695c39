"""Qwen3.5 and Qwen3-Next, with random weights that transformers saved, through the whole engine."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inspan import LLM
from tests.parity.llama_like import COMMON, VOCAB
from tests.parity.support import (
    DEVICE,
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

# Three key heads make uneven shares, and of two stages the second has no attention.
SIZES = COMMON | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
}
DENSE = SIZES | {"intermediate_size": 192}
EXPERTS = SIZES | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48}
WITH_IMAGES = {"vision_config": TOWER | {"out_hidden_size": 128}, "image_token_id": VOCAB - 1}
ONE_KEY_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS = {
    "dense": lambda **changes: transformers.Qwen3_5ForCausalLM(
        transformers.Qwen3_5TextConfig(**DENSE | changes)
    ),
    "dense_with_images": lambda: transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(
            text_config=DENSE | ONE_KEY_HEAD, tie_word_embeddings=True, **WITH_IMAGES
        )
    ),
    "experts": lambda: transformers.Qwen3_5MoeForCausalLM(
        transformers.Qwen3_5MoeTextConfig(**EXPERTS)
    ),
    "fused_experts_with_images": lambda: transformers.Qwen3_5MoeForConditionalGeneration(
        transformers.Qwen3_5MoeConfig(text_config=EXPERTS, **WITH_IMAGES)
    ),
    "next_with_experts": lambda: transformers.Qwen3NextForCausalLM(
        transformers.Qwen3NextConfig(**EXPERTS | {"rope_parameters": {"rope_theta": 1e4}})
    ),
}


def saved_model(name, folder, **changes):
    torch.manual_seed(0)
    model = MODELS[name](**changes).eval()
    add_noise(model, is_gain=lambda name: "linear_attn.norm" in name)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # or every head would forget within a few tokens
            parameter.data = torch.linspace(-6, 0, len(parameter)).bfloat16().float()
    model.save_pretrained(folder, save_original_format="fused" not in name)
    file = folder / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(4, 4)}, file)
    if "experts" in name:
        model.set_experts_implementation("eager")
    return model.to(DEVICE)


def engine(folder, dtype, **settings):
    limits = {"max_num_batched_tokens": 150, "max_num_seqs": 8, **preempting(22)}
    return LLM(folder, dtype=dtype, **limits, **settings)


def run_traffic(llm):
    """Two turns of a chat, and then more sequences than the cache holds.

    As Qwen's template does, the second turn drops the end of the first prompt, which opened a
    thought.
    """
    tokens = random.Random(0).choices(range(3, VOCAB - 1), k=300)
    (first,) = llm.generate([[*tokens[:207], 5, 6]], scored(12))
    (second,) = llm.generate([tokens[:270]], scored(8))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 192)
    prompts = [tokens[row * 31 :][: 1 + row * 9] for row in range(8)]
    crowd = llm.generate(prompts, scored(40, temperature=1.0, seed=3))
    assert preemptions(llm) > 0
    return [first, second, *crowd]


@on_the_cpu
@pytest.mark.parametrize(
    "name, tp, pp",
    [
        ("dense", 1, 1),
        ("dense_with_images", 2, 1),
        ("experts", 1, 2),
        ("fused_experts_with_images", 2, 1),
        ("next_with_experts", 2, 2),
    ],
)
def test_on_the_cpu(name, tp, pp, tmp_path, capfd):
    model = saved_model(name, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert any(key.endswith("experts.gate_up_proj") for key in stored) == ("fused" in name)
    ranks = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "transport": "shm"}
    with engine(tmp_path, "float32", **ranks) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    assert "unused" not in capfd.readouterr().err


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "name, dtype, changes",
    [
        ("dense", "float32", {}),
        ("dense", "bfloat16", REAL_HEADS),
        ("experts", "float32", {}),  # in 16 bits, rounding turns a near tie into another expert
        ("next_with_experts", "float32", {}),
    ],
)
def test_on_the_gpu(name, dtype, changes, tmp_path):
    model = saved_model(name, tmp_path, **changes)
    with engine(tmp_path, dtype) as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches_in(dtype, model, results)
