"""Families beyond Llama's shape, with seeded random weights, through the whole engine.

One start covers batching, chunked prompts, the prefix cache, the window and preemption.
"""

import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import transformers

from inspan import LLM
from tests.parity.support import DEVICE, add_noise, assert_matches, preemptions, scored, worker
from tests.parity.test_random_weights import TOLERANCES, needs_gpu
from tests.parity.test_ranks import layout, layout_name, on_cpu_ranks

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
    limits = {"max_num_batched_tokens": 72, "max_num_seqs": 8, "num_gpu_blocks_override": 22}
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


@on_cpu_ranks
@pytest.mark.parametrize(
    "family, ranks",
    [
        ("mistral", layout(tp=2, pp=2)),
        ("ministral3", layout(tp=2, pp=2)),
        ("mistral3", layout(tp=2)),
        ("gemma3_text", layout(tp=2, pp=2)),
        ("gemma3", layout()),
        ("gpt2", layout(tp=2, pp=2)),
        ("opt", layout(tp=2, pp=2)),
    ],
    ids=layout_name,
)
def test_on_the_cpu(family, ranks, tmp_path, capfd):
    model = saved_model(family, tmp_path)
    with engine(tmp_path, "float32", **ranks) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    printed = capfd.readouterr().err
    assert "unused" not in printed


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mistral", "ministral3", "gemma3_text", "gpt2", "opt"])
def test_on_the_gpu(family, dtype, tmp_path):
    model = saved_model(family, tmp_path)
    with engine(tmp_path, dtype) as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES[dtype])


@on_cpu_ranks
def test_window_pages_are_freed_while_a_sequence_runs(tmp_path):
    model = saved_model("gemma3_text", tmp_path)
    with LLM(tmp_path, dtype="float32") as llm, ThreadPoolExecutor() as pool:
        running, seen = pool.submit(llm.generate, [[5, 6, 7]], scored(LENGTH - 3)), set()
        while not wait([running], timeout=0.001).done:
            seen.add(llm._front.replicas[0].occupancy)
    assert max(now.window_pages_used for now in seen) <= 5 < max(now.pages_used for now in seen)
    assert_matches(model, running.result(), TOLERANCES["float32"])


def test_real_gpt2():
    name = "openai-community/gpt2"
    prompts = ["The capital of France is", "Grüße aus Köln! " * 12]
    with LLM(name, dtype="float32", gpu_memory_utilization=0.2, max_num_batched_tokens=64) as llm:
        results = llm.generate(prompts, scored(10))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert [result.prompt_token_ids for result in results] == tokenizer(prompts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    assert_matches(model, results, TOLERANCES["float32"])
