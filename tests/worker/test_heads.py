"""Gemma 4's assistant and Nemotron-H's MTP head, with their logits compared to transformers'."""

import copy
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from inspan import LLM, InspanError
from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.core.model.quantisation import Rule, Scheme
from inspan.core.model.speculation import Assistant, Mtp, Speculation
from inspan.core.protocol.messages import Model
from inspan.core.protocol.pools import Memory
from inspan.core.settings import Settings, checked_settings
from inspan.front.model.served_model import open_model
from inspan.scheduler.offload import Inventory
from inspan.scheduler.offload_room import estimate_room
from inspan.scheduler.sizing import require_room_for_weights
from inspan.worker.loading.drafters import load_drafter
from tests.checkpoint import gguf_noise
from tests.checkpoint.gguf_files import finish
from tests.kernels.support import HAS_GPU, runs_kernel
from tests.parity import test_gemma4, test_nemotron_h
from tests.parity.support import add_noise, assert_matches, on_the_cpu, scored
from tests.worker import drafting_rig
from tests.worker.drafting_rig import (
    PROMPT,
    SAMPLINGS,
    VOCAB,
    Rig,
    assert_same,
    run_in_graphs_and_plainly,
)

DRAFTS, WINDOW = 3, 9
GEMMA = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": WINDOW,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
KINDS = ["sliding_attention", "full_attention"]


def opened(model, /, notify=print, **keys):
    config = {"num_speculative_tokens": DRAFTS} | keys
    return open_model(checked_settings({"model": str(model), "speculative_config": config}), notify)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual.log_softmax(0), expected.log_softmax(0), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The assistant has fewer heads, and the model's last layer borrows too."""
    folder, own = tmp_path_factory.mktemp("gemma"), tmp_path_factory.mktemp("assistant")
    layers = {"num_hidden_layers": 4, "layer_types": [KINDS[0], *KINDS, KINDS[1]]}
    values = GEMMA | layers | {"num_kv_shared_layers": 1, "tie_word_embeddings": False}
    model = test_gemma4.saved_model(values, folder).cpu()
    text = GEMMA | {"hidden_size": 16, "num_attention_heads": 2, "layer_types": KINDS}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=32)
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    add_noise(assistant)
    for layer in assistant.model.layers:
        layer.layer_scalar.fill_(0.75)
        layer.self_attn.q_norm.weight.data /= 4
    assistant.save_pretrained(own)
    return folder, model, own, assistant


def assisted(gemma):
    return opened(gemma[0], method="mtp", model=str(gemma[2])).speculation


@torch.no_grad()
def test_an_assistants_logits_are_those_of_transformers(gemma):
    folder, model, _, assistant = gemma
    rig = Rig(folder, assisted(gemma), step_tokens=16)
    seen = rig.watch()
    ((made, _),) = rig.run([SAMPLINGS[2]], count=24)
    tokens = torch.tensor([PROMPT + made])
    theirs = model.model(tokens, return_shared_kv_states=True)
    assert len(seen) >= 15
    for index, (position, given, logits) in enumerate(seen[:15]):
        if index % DRAFTS == 0:
            newest, state = position + 1, theirs.last_hidden_state[:, position, None]
        caches = {
            kind: [part[:, :, first:newest] for part in theirs.shared_kv_states[kind]]
            for kind, first in zip(KINDS, (newest + 1 - WINDOW, 0), strict=True)
        }
        both = torch.cat([model.get_input_embeddings()(torch.tensor([given])), state], dim=2)
        out = assistant(
            inputs_embeds=both, position_ids=torch.tensor([[newest]]), shared_kv_states=caches
        )
        state = out.last_hidden_state
        assert_same_logits(logits[0], out.logits[0, 0])


def test_an_assistant_is_no_model(gemma):
    with pytest.raises(InspanError, match="is a drafter"):
        opened(gemma[2])


def test_with_an_assistant_the_text_is_the_plain_text(gemma):
    rig = Rig(gemma[0], assisted(gemma))
    assert_same(rig.run(SAMPLINGS), Rig(gemma[0], Speculation()).run(SAMPLINGS))
    rig.assert_some_held_and_some_not()


@runs_kernel
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_an_assistant_gives_the_same_drafts_in_graphs(gemma, monkeypatch):
    samplings, count = (SAMPLINGS, 40) if HAS_GPU else (SAMPLINGS[1:2], 5)
    rigs = run_in_graphs_and_plainly(gemma[0], assisted(gemma), samplings, count, monkeypatch)
    torch.testing.assert_close(*(one.drafter._states[0] for one in rigs), atol=1e-3, rtol=0)


def write_assistant(path, tensors, width=32):
    """With llama.cpp's own table of names, and the keys that its converter writes."""
    writer = gguf.GGUFWriter(path, "gemma4-assistant")
    sizes = {"block_count": 2, "nextn_predict_layers": 2, "attention.shared_kv_layers": 2}
    sizes |= {"embedding_length": 16, "embedding_length_out": width, "feed_forward_length": 32}
    sizes |= {"attention.key_length": 64, "attention.key_length_swa": 32, "context_length": 256}
    sizes |= {"attention.head_count": 2, "attention.sliding_window": WINDOW}
    for key, value in sizes.items():
        writer.add_uint32(f"gemma4-assistant.{key}", value)
    writer.add_head_count_kv([2, 1])
    writer.add_sliding_window_pattern([True, False])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_tensor("rope_freqs.weight", np.float32([1] * 8 + [1e30] * 24))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 2)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        own = f"nextn.{module}" if module.endswith("_projection") else names.get_name(module)
        writer.add_tensor(f"{own}.weight", tensor.numpy())
    finish(writer)
    return path


def first_logits(folder, speculation):
    rig = Rig(folder, speculation)
    seen = rig.watch()
    rig.run(SAMPLINGS[:1], count=6)
    return torch.cat([logits for *_, logits in seen[:DRAFTS]])


def test_an_assistant_drafts_the_same_from_gguf(gemma, tmp_path):
    path = write_assistant(tmp_path / "a.gguf", load_file(gemma[2] / "model.safetensors"))
    packed = opened(gemma[0], model=str(path)).speculation
    logits = (first_logits(gemma[0], one) for one in (packed, assisted(gemma)))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_an_assistant_that_was_not_asked_for_stops_no_start(gemma, tmp_path):
    model, said = gguf_noise.write_noise("gemma4", tmp_path / "m.gguf"), []
    assert GgufCheckpoint(model).lacks_head
    (tmp_path / "mtp-a.gguf").write_bytes(b"GGUF")
    assert opened(model, said.append).speculation.drafter is None
    assert "mtp-a.gguf is not used" in said[-1]
    tensors = load_file(gemma[2] / "model.safetensors")
    other = write_assistant(tmp_path / "mtp-a.gguf", tensors)
    assert opened(model, said.append).speculation.drafter is None
    assert "hidden size of 32" in said[-1]
    with pytest.raises(InspanError, match="hidden size of 32"):
        opened(model, model=str(other))

    del tensors["pre_projection.weight"]
    path = write_assistant(tmp_path / "a.gguf", tensors)
    speculation = opened(gemma[0], model=str(path)).speculation
    assert Rig(gemma[0], speculation, notify=said.append).drafter is None
    assert "without the assistant" in said[-1] and "pre_projection" in said[-1]


def test_an_assistant_is_found_beside_its_model(tmp_path):
    model = gguf_noise.write_noise("gemma4", tmp_path / "m.gguf")
    (tmp_path / "mtp-0.gguf").write_bytes(b"GGUF")
    path = gguf_noise.write_noise("gemma4-assistant", tmp_path / "mtp-m.gguf", name="Assistant")
    for keys in ({}, {"method": "mtp"}, {"model": f"{tmp_path}:mtp-m.gguf"}):
        drafter = opened(model, **keys).speculation.drafter
        assert isinstance(drafter, Assistant) and drafter.folder == str(path)
    assert opened(model, method="ngram").speculation.drafter is None


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    """transformers has no such head, so a model of two layers is wired as vLLM wires it."""
    folder, other = tmp_path_factory.mktemp("nemotron"), tmp_path_factory.mktemp("head")
    sizes = {"vocab_size": VOCAB, "moe_latent_size": 64, "num_nextn_predict_layers": 1}
    model = test_nemotron_h.saved_model(folder, "ME*", **sizes).cpu()
    head = test_nemotron_h.saved_model(other, "*E", **sizes).cpu().model
    own = torch.nn.ModuleDict({"eh_proj": torch.nn.Linear(256, 128, bias=False)})
    own.update({name: copy.deepcopy(head.norm_f) for name in ("enorm", "hnorm")})
    add_noise(own)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"mtp.layers.0.{name}": tensor for name, tensor in own.state_dict().items()}
    for name, tensor in load_file(other / "model.safetensors").items():
        name = name.replace("norm_f", "layers.1.final_layernorm")
        if ".layers." in name:
            tensors[f"mtp.{name.partition('.')[2]}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    return folder, model, head, own


@torch.no_grad()
def test_nemotrons_head(nemotron):
    folder, model, head, own = nemotron
    speculation = replace(opened(folder).speculation, lookup=None)
    assert speculation.drafter == Mtp()
    rig = Rig(folder, speculation, step_tokens=16)
    seen = rig.watch()
    ((made, _),) = rig.run([SAMPLINGS[2]], count=16)
    text = PROMPT + made
    target = model.model(torch.tensor([text])).last_hidden_state
    assert len(seen) >= 9
    for index, (position, given, logits) in enumerate(seen[:9]):
        if index % DRAFTS == 0:
            tokens, states = text[1 : position + 1], target[:, : position + 1]
        tokens += given
        embedded = own.enorm(model.get_input_embeddings()(torch.tensor([tokens])))
        merged = own.eh_proj(torch.cat([embedded, own.hnorm(states)], dim=2))
        last = head(inputs_embeds=merged).last_hidden_state[:, -1:]
        states = torch.cat([states, last], dim=1)
        assert_same_logits(logits[0], model.lm_head(last)[0, 0])
    assert made == Rig(folder, Speculation()).run([SAMPLINGS[2]], count=16)[0][0]


def test_nemotrons_head_from_gguf_has_the_names_of_its_safetensors(nemotron, tmp_path):
    model = gguf_noise.write_noise("nemotron_h_moe", tmp_path / "m.gguf")
    assert opened(model).speculation.drafter is None
    gguf_noise.write_noise("nemotron_h_moe", tmp_path / "mtp-m.gguf", only_head=True)
    assert opened(model).speculation.drafter == Mtp()

    def of_head(names):
        spare = ("experts.4", "experts.5")
        return {n for n in names if n.startswith("mtp.") and not any(one in n for one in spare)}

    stored = load_file(nemotron[0] / "model.safetensors")
    assert of_head(GgufCheckpoint(model).tensors()) == of_head(stored)


@on_the_cpu
def test_all_ranks_leave_out_a_head_that_one_cannot_read(nemotron, tmp_path, capfd):
    folder, model, *_ = nemotron
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    del tensors["mtp.layers.1.mixer.experts.5.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path, dtype="float32", tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert_matches(model, llm.generate([PROMPT], scored(4)), 2e-3)
    assert capfd.readouterr().err.count("without the MTP head") == 1


def test_a_card_keeps_room_for_a_16_bit_head_beside_4_bit_layers(nemotron):
    """With Lightning's sizes: its head takes 2.4 GiB, and each of its layers a third of that."""
    spec, gib = opened(nemotron[0]).spec, 1 << 30
    experts = replace(spec.mtp_layer.feed_forward, count=128, width=1856, latent_size=2688)
    layer = replace(spec.mtp_layer, feed_forward=experts)
    scheme = Scheme("modelopt", (Rule("nvfp4", 4),))
    spec = replace(spec, layers=(layer,) * 23, mtp_layer=layer, quantisation=scheme)
    given = Inventory(18 * gib, {}, {}, {}), [], Memory(True, False, 24 * gib, 24 * gib, 0), 0
    plain, drafting = (
        estimate_room(Settings(model=""), Model("", spec, speculation=one), *given)
        for one in (Speculation(), Speculation(drafter=Mtp()))
    )
    added = drafting.least + drafting.doubt - plain.least - plain.doubt
    assert added == pytest.approx(2.4 * gib, rel=0.02)


def test_a_default_head_that_does_not_fit_is_named(nemotron, monkeypatch):
    def on_a_full_card(*given):
        return load_drafter(*given[:4], lambda size: require_room_for_weights(size, 0, True), print)

    monkeypatch.setattr(drafting_rig, "load_drafter", on_a_full_card)
    with pytest.raises(InspanError, match=r"(?s)MTP head does not fit.*--spec-method ngram"):
        Rig(nemotron[0], opened(nemotron[0]).speculation)
