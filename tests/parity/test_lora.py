"""Adapters that PEFT wrote, through the whole engine, against PEFT."""

import os
import random
import shutil
import signal
import threading

import pytest
import torch
import transformers

from inspan import LLM, LoRARequest
from tests.adapters import saved_adapter
from tests.parity import dense_families, test_gemma4, test_hybrid, test_latent_families
from tests.parity.dense_families import GATED, VOCAB
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    add_noise,
    assert_matches,
    assert_matches_in,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)
from tests.parity.test_quantised import prepared
from tests.serving import wait_until

TOKENS = random.Random(0).choices(range(3, VOCAB), k=300)
KINDS = [
    {"r": 16, "lora_alpha": 24},
    {"r": 4, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    {
        "rank_pattern": {"layers.1.mlp.up_proj": 40, "o_proj": 1},
        "alpha_pattern": {r"0\.self_attn\.[qk]_proj": 20, "up_proj": 3},
        "target_modules": ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj"],
        "layers_to_transform": [0, 1],
    },
]


def qwen2(folder):
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**GATED)).eval()
    add_noise(model)
    model.save_pretrained(folder)
    return model.to(DEVICE)


def engine(folder, **settings):
    usual = {"dtype": "float32", "num_gpu_blocks_override": 256, "max_num_seqs": 24}
    return LLM(folder, enable_lora=True, skip_tokenizer_init=True, **usual | settings)


def with_adapters(model, folder, kinds=KINDS):
    """Each request, None among them, with the model that gives its results."""
    models = {None: model}
    for index, options in enumerate(kinds):
        request = LoRARequest(f"kind {index}", index + 1, folder / f"adapter{index}")
        models[request] = saved_adapter(model, request.lora_path, index, **options)
    return models


def run_mixed(llm, models, count=12):
    """Every adapter gets prompts that begin alike, so a page of another's would be found."""
    requests = [[*models][index % len(models)] for index in range(count)]
    prompts = [
        TOKENS[: 290 if index < len(models) else 1 + index * 7 % 60] for index in range(count)
    ]
    params = [scored(3 + index * 5 % 11) for index in range(count)]
    results = llm.generate(prompts, params, lora_request=requests)
    return {
        model: [result for result, own in zip(results, requests, strict=True) if own == request]
        for request, model in models.items()
    }


def assert_all_match(by_model):
    for model, results in by_model.items():
        assert_matches(model, results, TOLERANCES["float32"])
    base, adapted, *_ = by_model
    with pytest.raises(AssertionError, match="is off by"):
        assert_matches(base, by_model[adapted], 10 * TOLERANCES["float32"])


@on_the_cpu
def test_more_adapters_than_slots_share_batches_and_no_pages(tmp_path):
    models = with_adapters(model := qwen2(tmp_path), tmp_path)
    _, first, *_ = models
    with engine(tmp_path, max_loras=2, max_lora_rank=40) as llm:
        assert_all_match(run_mixed(llm, models))
        (again,) = llm.generate([TOKENS[:200]], scored(2), lora_request=first)
        assert again.num_cached_tokens == 192

        retrained = saved_adapter(model, first.lora_path, seed=9)
        results = llm.generate([TOKENS[:200]], scored(4), lora_request=first)
        assert results[0].num_cached_tokens == 0
        assert_matches(retrained, results, TOLERANCES["float32"])


@on_the_cpu
def test_over_ranks_and_stages_and_through_a_restart(tmp_path):
    models = with_adapters(qwen2(tmp_path), tmp_path)
    with engine(tmp_path, max_lora_rank=40, **layout(tp=2, pp=2)) as llm:
        assert_all_match(run_mixed(llm, models))
        for request in filter(None, models):
            shutil.rmtree(request.lora_path)
        front, victim = llm._front, worker(llm).pid
        os.kill(victim, signal.SIGSTOP)

        def kill_once_it_is_needed():
            wait_until(lambda: front.replicas[0].occupancy.running, "a step")
            os.kill(victim, signal.SIGKILL)

        threading.Thread(target=kill_once_it_is_needed).start()
        assert_all_match(run_mixed(llm, models, 8))
        assert worker(llm).pid != victim


@on_the_cpu
def test_over_a_quantised_base(tmp_path):
    settings, model = prepared("qwen2", "mixed", tmp_path)
    models = with_adapters(model, tmp_path, KINDS[:1])
    with engine(settings["model"]) as llm:
        assert_all_match(run_mixed(llm, models, 4))


def deepseek_v3(folder):
    model = test_latent_families.saved_model("deepseek_v3", folder)
    model.config.model_type = ""  # or PEFT takes the shared expert's names for the routed ones'
    return model


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FAMILIES = {
    "gpt2": (lambda folder: dense_families.saved_model("gpt2", folder), {"fan_in_fan_out": True}),
    "gemma3 with a tower": (
        lambda folder: dense_families.saved_model("gemma3", folder),
        {"target_modules": ATTENTION, "untrained": ["vision"]},
    ),
    "gemma4 with experts": (
        lambda folder: test_gemma4.saved_model(test_gemma4.KINDS["experts"], folder),
        {"target_modules": r".*(self_attn|mlp)\.\w+_proj"},
    ),
    "gemma4 with borrowed caches": (
        lambda folder: test_gemma4.saved_model(test_gemma4.KINDS["small"], folder),
        {"target_modules": ATTENTION},
    ),
    "qwen3.5": (lambda folder: test_hybrid.saved_model("dense", folder), {}),
    "deepseek_v3": (
        deepseek_v3,
        {"target_modules": r".*\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj|shared_experts\.\w+_proj)"},
    ),
}


@on_the_cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_block(family, tmp_path):
    save, options = FAMILIES[family]
    models = with_adapters(save(tmp_path), tmp_path, [options])
    with engine(tmp_path, **layout(tp=2 if family == "qwen3.5" else 1)) as llm:
        assert_all_match(run_mixed(llm, models, 4))


@pytest.mark.gpu
@needs_gpu
def test_in_bfloat16_on_the_gpu(tmp_path):
    models = with_adapters(qwen2(tmp_path), tmp_path)
    with engine(tmp_path, dtype="bfloat16", max_lora_rank=64) as llm:
        assert worker(llm).graphs
        by_model = run_mixed(llm, models, 48)
    for model, results in by_model.items():
        assert_matches_in("bfloat16", model, results)


@pytest.mark.gpu
@needs_gpu
def test_over_a_quantised_base_on_the_gpu(tmp_path):
    settings, model = prepared("llama", "mixed", tmp_path)
    models = with_adapters(model, tmp_path, KINDS[:1])
    with engine(settings["model"], dtype="float16") as llm:
        for model, results in run_mixed(llm, models, 24).items():
            assert_matches(model, results, TOLERANCES["float16"])
