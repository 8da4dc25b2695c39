"""Split over ranks in any way, a model still gives transformers' numbers."""

import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from inspan import LLM
from tests.parity.llama_like import run_traffic, saved_model
from tests.parity.support import (
    TOLERANCES,
    assert_matches,
    assert_matches_in,
    layout,
    layout_name,
    needs_gpu,
    on_the_cpu,
    preempting,
    preemptions,
    scored,
)
from tests.serving import MODEL

PROMPTS = [
    list(range(first, first + length)) for first, length in enumerate([1, 7, 12, 85, 64], 50)
]


def check_layout(folder, model, ranks):
    with LLM(folder, dtype="float32", max_num_batched_tokens=48, **ranks) as llm:
        results = llm.generate(PROMPTS, [scored(4 + index) for index in range(len(PROMPTS))])
        readies = [replica.ready for replica in llm._front.replicas]
    size = ranks["tensor_parallel_size"] * ranks["pipeline_parallel_size"]
    assert [len(ready.workers) for ready in readies] == [size] * ranks["data_parallel_size"]
    assert readies[0].transport == (ranks["transport"] if size > 1 else "none")
    assert_matches(model, results, TOLERANCES["float32"])
    if "tensor_split" in ranks:
        held = [worker.weight_bytes for worker in readies[0].workers]
        assert held[0] > 1.5 * held[1] and held[3] > 1.5 * held[2] > 0


@on_the_cpu
@pytest.mark.unaided
def test_real_weights():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    check_layout(MODEL, model, layout(tp=2, pp=2, transport="tcp"))


@on_the_cpu
@pytest.mark.parametrize(
    "ranks",
    [
        layout(tp=2, transport="gloo"),
        layout(tp=3, transport="tcp"),
        layout(tp=5),
        layout(pp=4),
        layout(tp=2, pp=2) | {"tensor_split": [3, 1, 0.2, 1], "cpu_stages": 2},
        pytest.param(layout(dp=2), marks=pytest.mark.unaided),
    ],
    ids=layout_name,
)
def test_heads_and_layers_that_divide_unevenly(ranks, tmp_path):
    check_layout(tmp_path, saved_model("smollm2", tmp_path), ranks)


@on_the_cpu
@pytest.mark.parametrize(
    "family, ranks",
    [("qwen2", layout(tp=2, pp=2)), ("llama", layout(tp=5))],  # biases; more ranks than heads
    ids=layout_name,
)
def test_random_weights_under_preemption(family, ranks, tmp_path):
    model = saved_model(family, tmp_path)
    prompts = [[row + 3] * 20 for row in range(6)]
    limits = {**preempting(12), "max_model_len": 128}
    with LLM(tmp_path, dtype="float32", **limits, **ranks) as llm:
        results = llm.generate(prompts, scored(30, temperature=1.0, seed=3))
        assert preemptions(llm) > 0
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "dtype, ranks",
    [
        ("float32", layout(tp=2, transport="auto")),
        ("bfloat16", layout(tp=2, transport="tcp")),
        ("float32", layout(tp=2) | {"disable_custom_all_reduce": True}),
        ("bfloat16", layout(pp=2, transport="auto")),
    ],
    ids=layout_name,
)
def test_two_ranks_on_one_card(dtype, ranks, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = saved_model("llama", tmp_path)
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 400, "num_gpu_blocks_override": 2000}
    with LLM(tmp_path, dtype=dtype, device_ids=[0, 0], **limits, **ranks) as llm:
        ready = llm._front.replicas[0].ready
        results = run_traffic(llm, rows=20)
        assert llm._front.incidents.count == 0
    assert all(worker.graphs for worker in ready.workers)
    assert ready.transport in ("shm", "tcp")
    if ranks["transport"] == "auto":
        assert "nccl" in capfd.readouterr().err  # which refuses two ranks on one card
    assert_matches_in(dtype, model, results)


@pytest.mark.gpu
@needs_gpu
def test_a_cpu_stage_before_a_card(tmp_path):
    model = saved_model("llama", tmp_path)
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 400, "num_gpu_blocks_override": 2000}
    with LLM(tmp_path, dtype="float32", cpu_stages=1, **limits, **layout(pp=2)) as llm:
        first, last = llm._front.replicas[0].ready.workers
        results = run_traffic(llm, rows=20)
        assert llm._front.incidents.count == 0
    assert first.device == "cpu" and last.graphs
    assert_matches_in("float32", model, results)


@pytest.mark.gpu
@needs_gpu
def test_the_larger_card_gets_the_larger_share(tmp_path, monkeypatch):
    folder = Path(__file__).parents[2] / "benchmarks/small_cards"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *sys.path]))
    monkeypatch.setenv("SMALL_CARDS", "2.18,3.2")
    model = saved_model("smollm2", tmp_path)
    # An even share of these blocks is more than the engine reckons the first card to have.
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 400, "num_gpu_blocks_override": 5000}
    with LLM(tmp_path, dtype="float32", device_ids=[0, 0], **limits, **layout(tp=2)) as llm:
        small, large = llm._front.replicas[0].ready.workers
        results = run_traffic(llm, rows=20)
    assert large.weight_bytes > 1.1 * small.weight_bytes
    assert_matches_in("float32", model, results)
