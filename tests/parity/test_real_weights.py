"""SmolLM2 in float32 gives transformers' log-probabilities, however its steps are scheduled."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from inspan import LLM
from tests.parity.support import (
    DEVICE,
    assert_matches,
    preempting,
    preemptions,
    scored,
)
from tests.serving import MODEL

TOLERANCE = 2e-3
STORY = (
    "The lighthouse keeper wrote in his log every night: the wind, the ships that passed, the oil "
    "that was left. In the winter of the long storm he wrote nothing for nine days, and when the "
    "supply boat came at last its crew found the lamp burning, the table laid for two, and a "
    "stranger asleep in the only chair. Nobody on the coast had reported a wreck. The keeper said"
)
PROMPTS = ["Hi", "def fibonacci(n):", "Die Hauptstadt von Österreich ist", STORY, STORY[90:]]


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, dtype="float32", gpu_memory_utilization=0.2) as llm:
        yield llm


def test_alone(llm, reference):
    assert_matches(reference, llm.generate("The capital of France is", scored(24)), TOLERANCE)


def test_batched(llm, reference):
    params = [scored(6 + 4 * index) for index in range(len(PROMPTS))]
    assert_matches(reference, llm.generate(PROMPTS, params), TOLERANCE)


def test_from_the_prefix_cache(llm, reference):
    (first,) = llm.generate(f"Again. {STORY}", scored(4))
    results = llm.generate([f"Again. {STORY}", f"Again. {STORY[:200]} sang"], scored(12))
    assert first.num_cached_tokens == 0
    assert all(result.num_cached_tokens >= 32 for result in results)
    assert_matches(reference, results, TOLERANCE)


def test_sampled_choices(llm, reference):
    results = llm.generate(f"Twice. {STORY}", scored(8, temperature=1.5, n=3, seed=1))
    assert len({output.text for output in results[0].outputs}) == 3
    assert_matches(reference, results, TOLERANCE)


def test_chunked_and_under_preemption(reference):
    small_cache = {"block_size": 32, **preempting(10), "max_model_len": 256}
    with LLM(MODEL, dtype="float32", max_num_batched_tokens=48, **small_cache) as llm:
        results = llm.generate(PROMPTS, scored(40))
        assert preemptions(llm) > 0
    assert max(len(result.prompt_token_ids) for result in results) > 48
    assert_matches(reference, results, TOLERANCE)
