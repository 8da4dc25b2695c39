"""Each family, with seeded random weights that transformers saved, through the whole engine."""

import pytest

from inspan import LLM
from tests.parity.llama_like import run_traffic, saved_model
from tests.parity.support import (
    TOLERANCES,
    assert_matches,
    assert_matches_in,
    needs_gpu,
    on_the_cpu,
    preempting,
    preemptions,
    scored,
    worker,
)


@on_the_cpu
@pytest.mark.parametrize(
    "family, dtype", [("llama", "float32"), ("qwen2", "float32"), ("qwen3", "bfloat16")]
)
def test_on_the_cpu(family, dtype, tmp_path):
    model = saved_model(family, tmp_path)
    with LLM(tmp_path, dtype=dtype, max_num_batched_tokens=200) as llm:
        results = run_traffic(llm, rows=12)
    assert_matches_in(dtype, model, results)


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
    assert_matches_in(dtype, model, results)


@pytest.mark.gpu
@needs_gpu
def test_preemption_leaves_seeded_text_unchanged_on_the_gpu(tmp_path):
    model = saved_model("llama", tmp_path)
    prompts = [[row + 3] * 20 for row in range(8)]
    params = scored(90, temperature=1.0, top_p=0.9, frequency_penalty=0.5, seed=7)
    limits = {"block_size": 32, **preempting(10), "max_model_len": 256}
    with LLM(tmp_path, dtype="float32", **limits) as llm:
        crowded = llm.generate(prompts, params)
        assert preemptions(llm) > 0
        alone = [llm.generate([prompt], params)[0] for prompt in prompts]
    assert [r.outputs[0].token_ids for r in crowded] == [r.outputs[0].token_ids for r in alone]
    assert_matches(model, crowded, TOLERANCES["float32"])
