"""Models of Llama's shape with seeded random weights, and traffic of every batch size."""

import random

import torch
import transformers

from tests.parity.support import DEVICE, add_noise, scored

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
    "smollm2": lambda: transformers.LlamaConfig(
        hidden_size=288,
        intermediate_size=768,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        **COMMON | {"num_hidden_layers": 6, "vocab_size": 1024},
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
