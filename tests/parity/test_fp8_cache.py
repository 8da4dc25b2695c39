"""The whole engine with an fp8 cache, against transformers with its keys and values rounded."""

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.llama import modeling_llama

from tests.parity.dense_families import GATED, engine, run_traffic
from tests.parity.support import (
    DEVICE,
    Reading,
    add_noise,
    assert_matches_in,
    errors,
    needs_gpu,
    on_the_cpu,
    worker,
)

FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Of each layer's keys and values. With e4m3, the smallest makes some values too large to hold.
SCALES = [(0.3, 0.004), (1.7, 0.05)]
# A key on the edge between two codes may take either, which can move a score by up to this.
TOLERANCE = 0.05
MEAN_TOLERANCE = 5e-3  # since few keys are on an edge


def saved_model(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**GATED | {"num_hidden_layers": len(SCALES)})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    add_noise(model)
    config.save_pretrained(folder)
    scales = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, pair in enumerate(SCALES)
        for name, scale in zip(("k_scale", "v_scale"), pair, strict=True)
    }
    safetensors.torch.save_file(model.state_dict() | scales, folder / "model.safetensors")
    return model.eval().to(DEVICE)


def round_keys_and_values(monkeypatch, dtype):
    attend, largest = modeling_llama.eager_attention_forward, torch.finfo(dtype).max

    def attend_to_rounded(module, queries, keys, values, *args, **options):
        rounded = (
            (part.float() / scale)
            .clamp(-largest, largest)
            .to(dtype)
            .float()
            .mul(scale)
            .to(part.dtype)
            for part, scale in zip((keys, values), SCALES[module.layer_idx], strict=True)
        )
        return attend(module, queries, *rounded, *args, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend_to_rounded)


def assert_matches_only_when_rounded(model, results, setting, monkeypatch):
    reading = Reading(results)
    unrounded = errors(reading.engine, reading.by(model))
    assert unrounded.max() > 4 * TOLERANCE and unrounded.mean() > 4 * MEAN_TOLERANCE
    round_keys_and_values(monkeypatch, FORMATS[setting])
    found = errors(reading.engine, reading.by(model))
    figures = f"Mean error: {found.mean():.2g}. Worst: {found.max():.2g}."
    print(figures)
    assert found.max() <= TOLERANCE and found.mean() <= MEAN_TOLERANCE, figures


@on_the_cpu
@pytest.mark.parametrize("setting", FORMATS)
def test_on_the_cpu(setting, tmp_path, monkeypatch):
    model = saved_model(tmp_path)
    with engine(tmp_path, "float32", kv_cache_dtype=setting) as llm:
        results = run_traffic(llm)
    assert_matches_only_when_rounded(model, results, setting, monkeypatch)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("setting", FORMATS)
def test_on_the_gpu(setting, tmp_path, monkeypatch):
    model = saved_model(tmp_path)
    with engine(tmp_path, "float32", kv_cache_dtype=setting) as llm:
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches_only_when_rounded(model, results, setting, monkeypatch)


@pytest.mark.gpu
@needs_gpu
def test_in_16_bits_on_the_gpu(tmp_path, monkeypatch):
    """Here many keys take a neighbouring code, so the worst error is beyond bfloat16's own."""
    model = saved_model(tmp_path)
    with engine(tmp_path, "bfloat16", kv_cache_dtype="fp8") as llm:
        results = run_traffic(llm)
    round_keys_and_values(monkeypatch, FORMATS["fp8"])
    assert_matches_in("bfloat16", model, results, worst=0.4)
