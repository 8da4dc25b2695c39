"""Families beyond Llama's shape, with seeded random weights, through the whole engine.

One start covers batching, chunked prompts, the prefix cache, the window and preemption.
"""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import transformers

from inspan import LLM
from tests.parity.dense_families import LENGTH, engine, run_traffic, saved_model
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    assert_matches,
    assert_matches_in,
    layout,
    layout_name,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)


@on_the_cpu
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


@on_the_cpu
@pytest.mark.parametrize("family", ["gpt2_gelu", "opt_gelu"])
def test_the_exact_gelu_is_not_taken_for_its_approximation(family, tmp_path):
    model = saved_model(family, tmp_path)
    with engine(tmp_path, "float32") as llm:
        assert llm._front.model.spec.family in ("gpt2", "opt")
        results = llm.generate([[*range(3, 40)]], scored(8))
    assert_matches(model, results, 2e-5)
    for module in model.modules():
        if isinstance(module, transformers.activations.GELUActivation):
            module.act = transformers.activations.NewGELUActivation().forward
    with pytest.raises(AssertionError):
        assert_matches(model, results, 2e-5)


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
    assert_matches_in(dtype, model, results)


@on_the_cpu
def test_window_pages_are_freed_while_a_sequence_runs(tmp_path):
    model = saved_model("gemma3_text", tmp_path)
    with LLM(tmp_path, dtype="float32") as llm, ThreadPoolExecutor() as pool:
        running, seen = pool.submit(llm.generate, [[5, 6, 7]], scored(LENGTH - 3)), set()
        while not wait([running], timeout=0.001).done:
            seen.add(llm._front.replicas[0].occupancy.used)
    assert max(used[1] for used in seen if used) <= 5 < max(used[0] for used in seen if used)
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
