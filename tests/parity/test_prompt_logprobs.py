"""A prompt's log-probabilities equal transformers', however the prompt came to be computed."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inspan import LLM, SamplingParams
from tests.parity.llama_like import VOCAB, saved_model
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    TOP,
    assert_matches_in,
    needs_gpu,
    on_the_cpu,
    preempting,
    preemptions,
    scored,
    worker,
)
from tests.serving import wait_until

TOKENS = random.Random(0).choices(range(VOCAB), k=400)
LIMITS = {"max_num_batched_tokens": 150, **preempting(28), "max_model_len": 440}


@torch.inference_mode()
def assert_prompts_match(model, results, tolerance):
    assert results
    for result in results:
        prompt = result.prompt_token_ids
        expected = model(torch.tensor([prompt], device=DEVICE)).logits[0].log_softmax(1).cpu()
        first, *rest = result.prompt_logprobs
        assert first is None
        for token, row, scores in zip(prompt[1:], expected[:-1], rest, strict=True):
            actual = torch.tensor([score.logprob for score in scores.values()])
            assert (actual - row[list(scores)]).abs().max() <= tolerance
            assert (actual.topk(TOP).values - row.topk(TOP).values).abs().max() <= tolerance
            above = [int((row > row[token] + gap * tolerance).sum()) for gap in (2, -2)]
            assert above[0] < scores[token].rank <= above[1]


def check_traffic(llm, model, dtype="float32"):
    """In chunks, already cached, beside unscored rows, and preempted."""
    llm.generate([TOKENS], scored(1))
    results = llm.generate([TOKENS], scored(2, prompt_logprobs=TOP))
    prompts = [TOKENS[row : row + length] for row, length in enumerate([1, 2, 60, 17, 151, 190])]
    # Greedy text would loop, and its drafts would end some rows before the cache fills.
    asked = [None if row == 2 else TOP for row in range(len(prompts))]
    params = [scored(50, prompt_logprobs=top, temperature=1.0, seed=3) for top in asked]
    results += llm.generate(prompts, params)
    assert preemptions(llm) > 0
    assert_matches_in(dtype, model, results)
    assert results.pop(3).prompt_logprobs is None
    assert_prompts_match(model, results, TOLERANCES[dtype])


@on_the_cpu
def test_on_one_rank_and_through_its_restart(tmp_path):
    model = saved_model("qwen3", tmp_path)
    with LLM(tmp_path, dtype="float32", **LIMITS) as llm, ThreadPoolExecutor() as pool:
        check_traffic(llm, model)
        (unanswered,) = llm.generate([TOKENS], SamplingParams(max_tokens=0, prompt_logprobs=TOP))
        running = pool.submit(llm.generate, [TOKENS] * 4, scored(40, prompt_logprobs=TOP))
        wait_until(lambda: llm._front.replicas[0].occupancy.waiting in (1, 2), "the second prompt")
        os.kill(worker(llm).pid, signal.SIGKILL)
        results = running.result()
        assert llm._front.incidents.count == 1
    assert (unanswered.outputs[0].token_ids, unanswered.outputs[0].finish_reason) == ([], "length")
    assert_prompts_match(model, [unanswered, *results], TOLERANCES["float32"])


@on_the_cpu
def test_on_two_stages_of_two_ranks(tmp_path):
    model = saved_model("qwen3", tmp_path)
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "transport": "shm"}
    with LLM(tmp_path, dtype="float32", **LIMITS, **ranks) as llm:
        check_traffic(llm, model)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_the_gpu(dtype, tmp_path):
    model = saved_model("llama", tmp_path)
    with LLM(tmp_path, dtype=dtype, max_num_seqs=8, **LIMITS) as llm:
        check_traffic(llm, model, dtype)
