"""Weights in host memory through the whole engine. Without a GPU, the CPU stands in for one."""

import os
import random
import signal
from pathlib import Path

import pytest
import torch
import transformers

from inspan import LLM
from tests.checkpoint import gguf_files
from tests.parity import dense_families, test_gpt_oss
from tests.parity.llama_like import COMMON, run_traffic
from tests.parity.routed_models import quantised
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    add_noise,
    assert_matches,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)
from tests.serving import serving, wait_until, write_tiny_model

LAYERS, EXPERTS = 5, 12
EXPERT_GIB = 3 * 128 * 128 * 4 / 2**30  # in float32
LIMITS = {"max_num_batched_tokens": 640, "num_gpu_blocks_override": 200, "max_num_seqs": 16}


@pytest.fixture(autouse=DEVICE == "cpu")
def _across_a_bus(monkeypatch):
    paths = [str(Path(__file__).with_name("sabotage")), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        hidden_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        moe_intermediate_size=128,
        num_experts=EXPERTS,
        num_experts_per_tok=3,
        **COMMON | {"num_hidden_layers": LAYERS},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    add_noise(model)
    model.save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    model.set_experts_implementation("eager")
    return folder, model.to(DEVICE)


@pytest.mark.gpu
def test_a_long_prompt_a_crowd_drafts_and_a_restart(mixture, capfd):
    folder, model = mixture
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    settings = LIMITS | {"cpu_offload_gb": 25 * EXPERT_GIB, "speculative_config": drafts}
    with LLM(folder, dtype="float32", keeper=True, spare_worker=False, **settings) as llm:
        first, tally = worker(llm), llm._front.dispatcher.tallies[0]
        assert first.offloaded.cached_experts == 5 * LAYERS and not first.offloaded.streamed_bytes
        assert bool(first.graphs) == (DEVICE != "cpu")
        results = run_traffic(llm, rows=6)
        assert tally.drafts and tally.expert_hits and tally.expert_misses

        if DEVICE == "cpu":  # a start on a GPU takes long
            os.kill(first.pid, signal.SIGKILL)
            results += llm.generate([[5, 6, 7]], scored(8))
            assert worker(llm).pid != first.pid
            assert worker(llm).offloaded.cached_experts == first.offloaded.cached_experts
    assert_matches(model, results, TOLERANCES["float32"])
    told = capfd.readouterr().err
    assert told.count("the embedding and the experts of 5 layers (the card caches 5 of 12") == 1


@on_the_cpu
def test_all_that_can_move_on_two_ranks_with_biases(tmp_path):
    model = test_gpt_oss.saved_model(tmp_path)
    settings = layout(tp=2) | {"cpu_offload_gb": 10}
    with dense_families.engine(tmp_path, "float32", **settings) as llm:
        assert worker(llm).offloaded.streamed_bytes and worker(llm).offloaded.experts
        results = llm.generate([list(range(3, 90)), [4]], scored(6))
    assert_matches(model, results, TOLERANCES["float32"])


def test_experts_that_each_have_an_order_of_columns(mixture, tmp_path):
    packed, model = quantised(mixture[0], tmp_path, "GPTQ act-order")
    with LLM(packed, dtype="float32", cpu_offload_gb=0.0008, **LIMITS) as llm:
        assert 0 < worker(llm).offloaded.cached_experts < LAYERS * EXPERTS
        results = llm.generate([random.Random(0).choices(range(1000), k=40)], scored(8))
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.mark.gpu
def test_a_dense_gguf_file_streams(tmp_path):
    folder = gguf_files.save_model("llama", tmp_path, num_hidden_layers=3)
    path = gguf_files.convert(folder, tmp_path / "llama.gguf", dtype="Q5_0")
    with LLM(path, dtype="float32", max_model_len=128, cpu_offload_gb=0.0004, **LIMITS) as llm:
        assert worker(llm).offloaded.streamed_bytes and not worker(llm).graphs
        results = llm.generate([list(range(3, 70)), [9]], scored(8))
    assert_matches(gguf_files.unpacked_model(folder, path).to(DEVICE), results, 5e-3)


@on_the_cpu
def test_a_model_larger_than_the_card_serves_with_no_flag_for_it(tmp_path):
    changes = '{"num_hidden_layers": 8, "intermediate_size": 2048}'  # 12 MiB, and the embedding
    flags = ["--load-format", "dummy", "--dtype", "float32", "--hf-overrides", changes]
    flags += ["--max-num-seqs", 1, "--max-model-len", 64, "--no-spare-worker"]
    card = {"CARD_BYTES": str(int((768 + 4 + 20) * 2**20 / 0.9))}  # reserves, a step, and weights
    with serving(write_tiny_model(tmp_path), *flags, env=card) as server:
        body = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
        server.http.post("/v1/completions", json=body).raise_for_status()
        facts = server.status()["replicas"][0]["workers"][0]["offloaded"]
        assert 4 << 20 < facts["streamed_bytes"] == facts["pinned_bytes"] < 12 << 20
        assert "inspan:expert_cache_hits_total" in server.http.get("/metrics").text
        wait_until(lambda: "of matrices that every step reads. A token waits" in server.log, "it")


@on_the_cpu
def test_weights_that_would_fit_make_room_for_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("CARD_BYTES", str(int((768 + 4 + 30) * 2**20 / 0.9)))  # 25 MiB of weights
    settings = {"hf_overrides": {"num_hidden_layers": 8, "intermediate_size": 2048}}
    settings |= {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 1, "max_model_len": 64}
    with LLM(write_tiny_model(tmp_path), **settings, enable_lora=True, max_loras=3) as llm:
        assert worker(llm).offloaded.streamed_bytes  # a slot takes over 3 MiB


@on_the_cpu
@pytest.mark.parametrize(("left_mib", "moves"), [(28, False), (22, True)])
def test_weights_that_nearly_fill_the_card_move_only_if_the_start_fails(
    tmp_path, monkeypatch, left_mib, moves
):
    card = int((768 + 4 + 1024 + 20) * 2**20 / 0.97)  # the ample estimate leaves 20 MiB
    monkeypatch.setenv("CARD_BYTES", str(2 * card))
    monkeypatch.setenv("WORKING_BYTES", str(card - (left_mib << 20)))  # 25 MiB of weights
    settings = {"hf_overrides": {"num_hidden_layers": 8, "intermediate_size": 2048}}
    settings |= {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 1, "max_model_len": 64}
    settings |= {"gpu_memory_utilization": 0.5, "keeper": True, "spare_worker": False}
    with LLM(write_tiny_model(tmp_path), **settings) as llm:
        assert bool(worker(llm).offloaded) == moves
        causes = [incident["cause"] for incident in llm._front.incidents.latest]
        assert causes == ["kv-cache-too-small"] * moves
        assert len(llm.generate([[5, 6, 7]], scored(4))[0].outputs[0].token_ids) == 4


@on_the_cpu
def test_a_device_that_computes_in_host_memory_copies_nothing(mixture, monkeypatch, capfd):
    monkeypatch.undo()
    with LLM(mixture[0], cpu_offload_gb=1, **LIMITS) as llm:
        assert worker(llm).offloaded is None
    assert "--cpu-offload-gb is not needed" in capfd.readouterr().err


@needs_gpu
@pytest.mark.parametrize("share", [0.4, 10], ids=["experts", "all"])
def test_results_in_16_bits_are_those_with_everything_on_the_card(mixture, tmp_path, share):
    packed, _ = quantised(mixture[0], tmp_path, "AWQ")
    size = sum(file.stat().st_size for file in packed.glob("*.safetensors")) / 2**30
    settings = LIMITS | {"speculation": False, "enforce_eager": share > 1}

    def scores(**more):
        with LLM(packed, dtype="float16", **settings, **more) as llm:
            assert bool(worker(llm).offloaded) == bool(more)
            prompts = [random.Random(size).choices(range(1000), k=size) for size in (600, 40, 1)]
            results = [llm.generate([prompt], scored(20))[0] for prompt in prompts]
        return [result.outputs[0].logprobs for result in results]

    assert scores(cpu_offload_gb=share * size) == scores()
