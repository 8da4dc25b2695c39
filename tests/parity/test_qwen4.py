"""Qwen4 and Qwen3.8-Flash-Next, with seeded random weights, through the whole engine."""

import copy
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from inspan.core.model.speculation import Mtp, Speculation
from inspan.core.protocol.request import Sampling
from tests.loading.writers import FORMATS, quantise
from tests.parity import test_hybrid
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    Reading,
    add_noise,
    assert_matches,
    errors,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)
from tests.parity.test_hybrid import DENSE, EXPERTS, engine
from tests.vision_models import QWEN4
from tests.worker.drafting_rig import PROMPT, Rig

END = 7
NGRAMS = {"ple_layer_ids": [1, 3], "heads_per_ngram": 2, "eos_token_id": [END, 2]}
NGRAMS |= {"ple_embed_dim": 64, "ngram_vocab_size_base": 300, "split_ngram_parts": 4}
CONFIGS = {
    "qwen4_text": DENSE | QWEN4 | {"hc_count": 3, "indexer_compress_ratio": 3},
    "qwen4_exp_text": EXPERTS | QWEN4 | NGRAMS | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": EXPERTS
    | QWEN4
    | NGRAMS
    | {"indexer_budget": 8, "num_mtp_layers": 1, "ple_layer_ids": [1]},
}


def noisy(model):
    add_noise(model, is_gain=lambda name: "linear_attn.norm" in name)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # or every head would forget within a few tokens
            parameter.data = torch.linspace(-6, 0, len(parameter)).bfloat16().float()
        elif "input_mix" in name or "inject" in name:  # or every gate would be about a half
            parameter.data *= 4
    return model.eval()


def saved_model(family, folder, **changes):
    pytest.importorskip(f"transformers.models.{family.removesuffix('_text')}")
    torch.manual_seed(0)
    values = copy.deepcopy(CONFIGS[family] | changes)
    values["rope_parameters"]["partial_rotary_factor"] = 0.25
    config = transformers.AutoConfig.for_model(family, **values)
    model = noisy(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    if family != "qwen4_text":
        model.set_experts_implementation("eager")
    return model


def run_traffic(llm):
    """Also with end tokens, past which no n-gram reaches."""
    prompt = random.Random(1).choices([END, 11, 12, 13], k=60)
    return [*test_hybrid.run_traffic(llm), *llm.generate([prompt, [END]], scored(24))]


def round_the_tables(folder, model):
    """To fp8 with one scale, as the published file has it."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([1 / 64]).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        if "ngram_embedding" in name:
            parameter.data = (parameter.data * 64).to(torch.float8_e4m3fn).float() / 64


@on_the_cpu
def test_flash_next_in_fp8_over_ranks(tmp_path, capfd):
    saved_model("qwen4_exp_text", tmp_path / "original")
    packed, unpacked = quantise(tmp_path / "original", tmp_path, *FORMATS["fp8 block"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        unpacked, dtype=torch.float32, experts_implementation="eager"
    )
    round_the_tables(packed, model)
    with engine(packed, "float32", model_impl="vllm", **layout(tp=2, pp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    assert "unused" not in capfd.readouterr().err

    model.model.layers[1].self_attn.indexer.token_budget -= 4  # the control: one group fewer
    reading = Reading(results[:1])
    assert errors(reading.engine, reading.by(model)).mean() > 5 * TOLERANCES["float32"]


@on_the_cpu
def test_dense_with_groups_that_cross_pages(tmp_path):
    model = saved_model("qwen4_text", tmp_path)
    with engine(tmp_path, "float32", model_impl="vllm") as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])


def add_mtp_head(model, folder):
    head = noisy(MtpModel(model, 1).layers[0]).float()
    own = {}
    for name, tensor in head.state_dict().items():
        for theirs, stored in {
            "mtp_block.": "layers.0.",
            "enorm": "pre_fc_norm_embedding",
            "hnorm": "pre_fc_norm_hidden",
            "e_proj": "fc_embedding",
            "h_proj": "fc_hidden",
        }.items():
            name = stored + name.removeprefix(theirs) if name.startswith(theirs) else name
        own[f"mtp.{name}"] = tensor
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    return head


@torch.inference_mode()
def test_the_head_gives_the_logits_of_transformers_and_changes_no_score(tmp_path):
    """Nearly every draft is wrong, so the rings and the groups take many back."""
    types = ["linear_attention", "full_attention"]  # transformers builds the head like the last
    model = saved_model("qwen4_moe_text", tmp_path, layer_types=types, num_hidden_layers=2)
    head = MtpModel(model, 1)
    head.layers[0] = add_mtp_head(model, tmp_path)
    streams = []
    for mixer in (model.model.hyper_connection_mixer, head.layers[0].hyper_connection_mixer):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    rig = Rig(tmp_path, Speculation(3, is_fixed=True, drafter=Mtp()), step_tokens=16)
    seen = rig.watch()
    ((tokens, scores),) = rig.run([Sampling(logprobs=0)], count=14)
    text = torch.tensor([PROMPT + tokens])
    expected = model(text).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)[range(14), tokens]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-3, rtol=0)
    assert len(seen) >= 6
    for index, (position, (token,), (logits,)) in enumerate(seen[:6]):
        if index % 3 == 0:
            inputs, hidden = text[:, 1 : position + 1], streams[0][:, : position + 1]
        inputs = torch.cat([inputs, torch.tensor([[token]])], dim=1)
        places = torch.arange(position + 1)[None, None]
        out = head.forward_layer(0, hidden, places, None, input_ids=inputs)
        torch.testing.assert_close(logits, model.lm_head(out[0, -1]), atol=1e-3, rtol=0)
        hidden = torch.cat([hidden, streams[-1][:, -1:]], dim=1)


@pytest.mark.gpu
@needs_gpu
def test_on_the_gpu(tmp_path):
    model = saved_model("qwen4_exp_text", tmp_path)
    with engine(tmp_path, "float32", model_impl="vllm") as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches(model.to(DEVICE), results, TOLERANCES["float32"])
