"""Each family, with seeded random weights that transformers saved, through the whole engine."""

import random

import pytest
import torch
import transformers

from inspan import LLM
from tests.parity.support import DEVICE, add_noise, assert_matches, preemptions, scored, worker

VOCAB = 1000
COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 3,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1280,
        num_attention_heads=4,
        num_key_value_heads=1,
        rope_parameters=LLAMA3_ROPE,
        **COMMON,
    ),
    "qwen2": lambda: transformers.Qwen2Config(
        hidden_size=448,
        intermediate_size=600,
        num_attention_heads=7,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        **COMMON,
    ),
    "qwen3": lambda: transformers.Qwen3Config(
        hidden_size=256,
        intermediate_size=768,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=80,
        **COMMON,
    ),
}
# Log-probabilities spread by about one here, so any wrong step is far outside these.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 0.15}
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="PyTorch finds no GPU here")


def saved_model(family, folder):
    """In several shards, with norms and biases that are not at their neutral values."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]()).eval()
    add_noise(model)
    model.save_pretrained(folder, max_shard_size="2MB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return model.to(DEVICE)


def run_traffic(llm, rows):
    """A long prompt alone, then a crowd that thins out through every batch size."""
    tokens = random.Random(0).choices(range(VOCAB), k=700)
    results = llm.generate([tokens], scored(6))
    prompts = [tokens[row * 13 % 300 :][: 1 + row * 37 % 90] for row in range(rows)]
    params = [scored(2 + row % 40) for row in range(rows + 1)]
    results += llm.generate([*prompts, tokens[:500]], params)
    assert results[-1].num_cached_tokens > 0
    return results


@pytest.mark.skipif(DEVICE != "cpu", reason="the engine takes the GPU where there is one")
@pytest.mark.parametrize(
    "family, dtype", [("llama", "float32"), ("qwen2", "float32"), ("qwen3", "bfloat16")]
)
def test_on_the_cpu(family, dtype, tmp_path):
    model = saved_model(family, tmp_path)
    with LLM(tmp_path, dtype=dtype, max_num_batched_tokens=200) as llm:
        results = run_traffic(llm, rows=12)
    assert_matches(model, results, TOLERANCES[dtype])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize(
    "family, dtype",
    [
        ("llama", "float32"),
        ("llama", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen2", "float16"),
        ("qwen3", "float32"),
        ("qwen3", "bfloat16"),
    ],
)
def test_on_the_gpu(family, dtype, eager, tmp_path):
    model = saved_model(family, tmp_path)
    limits = {"max_num_batched_tokens": 400, "num_gpu_blocks_override": 2000}
    with LLM(tmp_path, dtype=dtype, enforce_eager=eager, **limits) as llm:
        assert worker(llm).kernels == "triton"
        assert (worker(llm).graphs == 0) == eager
        results = run_traffic(llm, rows=200)
    assert_matches(model, results, TOLERANCES[dtype])


@pytest.mark.gpu
@needs_gpu
def test_preemption_leaves_seeded_text_unchanged_on_the_gpu(tmp_path):
    model = saved_model("llama", tmp_path)
    prompts = [[row + 3] * 20 for row in range(8)]
    params = scored(90, temperature=1.0, top_p=0.9, frequency_penalty=0.5, seed=7)
    limits = {"block_size": 32, "num_gpu_blocks_override": 10, "max_model_len": 256}
    with LLM(tmp_path, dtype="float32", **limits) as llm:
        crowded = llm.generate(prompts, params)
        assert preemptions(llm) > 0
        alone = [llm.generate([prompt], params)[0] for prompt in prompts]
    assert [r.outputs[0].token_ids for r in crowded] == [r.outputs[0].token_ids for r in alone]
    assert_matches(model, crowded, TOLERANCES["float32"])
