"""Dense models beyond Llama's shape with seeded random weights, and traffic for a small cache."""

import random

import torch
import transformers

from inspan import LLM
from tests.parity.support import DEVICE, add_noise, preempting, preemptions, scored

VOCAB, WINDOW, LENGTH = 500, 40, 320
TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
SHAPE = TOKENS | {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": LENGTH,
}
GATED = SHAPE | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
MINISTRAL = GATED | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 10.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
}
GEMMA = GATED | {
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 100,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
CONFIGS = {
    "mistral": lambda: transformers.MistralConfig(sliding_window=WINDOW, **GATED),
    "ministral3": lambda: transformers.Ministral3Config(**MINISTRAL),
    "mistral3": lambda: transformers.Mistral3Config(
        text_config=transformers.Ministral3Config(**MINISTRAL),
        vision_config=TOWER | {"model_type": "pixtral"},
    ),
    "gemma3_text": lambda: transformers.Gemma3TextConfig(**GEMMA),
    "gemma3": lambda: transformers.Gemma3Config(
        text_config=GEMMA, vision_config=TOWER, mm_tokens_per_image=4
    ),
    "gpt2": lambda: transformers.GPT2Config(**SHAPE),
    "opt": lambda: transformers.OPTConfig(ffn_dim=256, **SHAPE),
    "gpt2_gelu": lambda: transformers.GPT2Config(activation_function="gelu", **SHAPE),
    "opt_gelu": lambda: transformers.OPTConfig(ffn_dim=256, activation_function="gelu", **SHAPE),
}


def saved_model(family, folder):
    """With noise on every parameter. OPT is pickled, as it is on the hub."""
    torch.manual_seed(0)
    config = CONFIGS[family]()
    has_tower = hasattr(config, "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config).eval()
    add_noise(model, lambda name: name.endswith("weight") and "gemma" not in family)
    if family == "opt":
        config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size="1MB")
    return model.to(DEVICE)


def engine(folder, dtype, **settings):
    limits = {"max_num_batched_tokens": 72, "max_num_seqs": 8, **preempting(22)}
    return LLM(folder, dtype=dtype, **limits, **settings)


def run_traffic(llm):
    """Two turns of a chat, far past the window, and then more sequences than the cache holds."""
    tokens = random.Random(0).choices(range(3, VOCAB), k=300)
    (first,) = llm.generate([tokens[:200]], scored(12))
    (second,) = llm.generate(
        [tokens[:200] + first.outputs[0].token_ids + tokens[200:260]], scored(8)
    )
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 208)
    prompts = [tokens[row * 31 :][: 1 + row * 9] for row in range(8)]
    crowd = llm.generate(prompts, scored(50, temperature=1.0, seed=3))
    assert preemptions(llm) > 0
    return [first, second, *crowd]
