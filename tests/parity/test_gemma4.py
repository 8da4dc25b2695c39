"""Gemma 4's three kinds of text model, with seeded random weights, through the whole engine."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inspan import LLM
from tests.loading.writers import FORMATS, quantise
from tests.parity.dense_families import GATED, WINDOW, engine, run_traffic
from tests.parity.images import assert_all_match
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    add_noise,
    assert_matches,
    assert_matches_in,
    layout,
    layout_name,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)
from tests.vision_models import VisionModel, noise

SLIDING, FULL = "sliding_attention", "full_attention"
DENSE = GATED | {
    "num_hidden_layers": 2,
    "sliding_window": WINDOW,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 128}
SMALL = {
    "num_hidden_layers": 8,
    "layer_types": [SLIDING] * 4 + [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
    "attention_k_eq_v": False,
    "global_head_dim": 128,
}
# The second of two stages must then begin a layer early, to have both the lenders.
EARLY_LENDER = {"layer_types": [SLIDING] * 4 + [FULL] * 2 + [SLIDING, FULL]}
WHOLE_EXPERTS = {"enable_expert_parallel": True}
KINDS = {"dense": DENSE, "experts": DENSE | EXPERTS | {"top_k_experts": 2}, "small": DENSE | SMALL}


def saved_model(values, folder, name="Gemma4ForCausalLM"):
    """With noise on every parameter, and on the layers' scalars, which are buffers."""
    torch.manual_seed(0)
    if name == "Gemma4ForConditionalGeneration":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        values = {"text_config": values, "vision_config": tower}
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**values))
    add_noise(model, lambda name: "norm" in name or "scale" in name)
    for layer in model.get_decoder().layers:
        layer.layer_scalar.copy_((0.5 + torch.rand(1)).bfloat16())
        layer.self_attn.q_norm.weight.data /= 8  # or unscaled scores would pick one key alone
    model.save_pretrained(folder)
    return model.eval().to(DEVICE)


@on_the_cpu
@pytest.mark.parametrize(
    "kind, name, ranks",
    [
        ("dense", "Gemma4UnifiedForCausalLM", layout(tp=2, pp=2)),
        ("experts", "Gemma4ForConditionalGeneration", layout(tp=2) | WHOLE_EXPERTS),
        ("small", "Gemma4ForCausalLM", layout(tp=2, pp=2)),
    ],
    ids=layout_name,
)
def test_on_the_cpu(kind, name, ranks, tmp_path, capfd):
    model = saved_model(KINDS[kind] | (EARLY_LENDER if kind == "small" else {}), tmp_path, name)
    if kind == "small":  # transformers passes over these
        stored = load_file(tmp_path / "model.safetensors")
        stored["model.layers.7.self_attn.k_proj.weight"] = torch.ones(256, 128)
        save_file(stored, tmp_path / "model.safetensors")
    with engine(tmp_path, "float32", **ranks) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    printed = capfd.readouterr().err
    assert "unused" not in printed and "ignores" not in printed


@on_the_cpu
def test_quantised(tmp_path):
    saved_model(KINDS["small"] | EXPERTS | {"top_k_experts": 2}, tmp_path / "original")
    store_experts_apart(tmp_path / "original" / "model.safetensors")
    packed, unpacked = quantise(tmp_path / "original", tmp_path, *FORMATS["W4A16"])
    assert "model.layers.0.experts.3.up_proj.weight_packed" in load_file(
        packed / "model.safetensors"
    )
    store_experts_stacked(unpacked / "model.safetensors")
    model = transformers.Gemma4ForCausalLM.from_pretrained(unpacked, dtype=torch.float32)
    with engine(packed, "float32") as llm:
        results = llm.generate([list(range(3, 90)), [7]], scored(6))
    assert_matches(model, results, TOLERANCES["float32"])


@on_the_cpu
def test_images(tmp_path):
    """Wide, tall, a line of either kind, and then the first from the prefix cache."""
    model = VisionModel("gemma4", tmp_path)
    reference = model.save_weights()
    two = f"First:\n{model.mark} and second: {model.mark} How do these two differ?"
    prompts = [(two, [noise(90, 41), noise(37, 75, 1)]), (two, [noise(900, 3), noise(2, 150, 2)])]
    requests = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in prompts]
    params = scored(4, logit_bias={model.config.image_token_id: -100})
    limits = {"max_num_batched_tokens": 80, "max_num_seqs": 4, "num_gpu_blocks_override": 40}
    with LLM(tmp_path, dtype="float32", **limits) as llm:
        results = llm.generate(requests, params) + llm.generate(requests[:1], params)
    assert results[2].num_cached_tokens > 140
    assert_all_match(model, reference, list(zip([*prompts, prompts[0]], results, strict=True)))


def store_experts_apart(path):
    stored = load_file(path)
    for name in [name for name in stored if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix(".gate_up_proj")
        stacks = *stored.pop(name).chunk(2, 1), stored.pop(f"{experts}.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            stored |= {f"{experts}.{n}.{part}_proj.weight": w.clone() for n, w in enumerate(stack)}
    save_file(stored, path)


def store_experts_stacked(path):
    stored = load_file(path)
    for experts in {name.partition(".experts.")[0] for name in stored if ".experts." in name}:
        gate, up, down = (
            torch.stack([stored.pop(f"{experts}.experts.{n}.{part}_proj.weight") for n in range(4)])
            for part in ("gate", "up", "down")
        )
        stored[f"{experts}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        stored[f"{experts}.experts.down_proj"] = down
    save_file(stored, path)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_the_gpu(dtype, tmp_path):
    """All the new blocks in one model. Every expert is active, so rounding breaks no near tie."""
    shape = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "global_head_dim": 512}
    values = KINDS["small"] | EXPERTS | shape | {"top_k_experts": 4, "attention_k_eq_v": True}
    model = saved_model(values, tmp_path)
    with engine(tmp_path, dtype) as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches_in(dtype, model, results, worst=0.3, wrong_by=0.3)
