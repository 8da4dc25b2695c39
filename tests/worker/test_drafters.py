"""A drafter that is wired wrongly still gives the right text, so its own logits are compared."""

import functools
import json
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from msgspec.structs import replace

from inspan import LLM, InspanError, SamplingParams
from inspan.checkpoint.config import Config
from inspan.core.model.speculation import Speculation
from inspan.core.protocol.request import Sampling
from inspan.core.settings import checked_settings
from inspan.families import read_spec
from inspan.front.model.speculation import choose_speculation
from tests.kernels.support import HAS_GPU, runs_kernel
from tests.parity.support import add_noise, on_the_cpu
from tests.scripted_model import write_tokenizer
from tests.vision_models import VisionModel, noise
from tests.worker import published_drafters as published
from tests.worker.drafting_rig import (
    CONFIG,
    LENGTH,
    PROMPT,
    SAMPLINGS,
    Rig,
    assert_same,
    run_in_graphs_and_plainly,
)
from tests.worker.published_drafters import SECOND, SHORT, WINDOWS, Text

DRAFTS = published.BLOCK - 1
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 3.0}
DRAFTERS = {
    "draft_model": published.small_model,
    "dflash": published.z_lab,
    "dflash-causal-window": partial(published.z_lab, own=SCALED, attention_bias=True, **WINDOWS),
    "dflash2": partial(
        published.z_lab, own=SECOND | {"target_layer_ids": [0, 2, 4]}, is_causal=False, **WINDOWS
    ),
    "speculators-dflash": partial(published.speculators_dflash, draft_vocab_size=len(SHORT)),
    "speculators-dflash2": partial(
        published.speculators_dflash, is_second=True, sample_from_anchor=True, **SECOND
    ),
    "eagle3": partial(published.eagle3, unwrapped=True, draft_vocab_size=len(SHORT)),
    "speculators-eagle3": partial(published.eagle3, norm_before_residual=True, norm_before_fc=True),
    "speculators-eagle3.1": partial(
        published.eagle3,
        layer_type="qwen3",
        draft_vocab_size=len(SHORT),
        eagle_aux_hidden_state_layer_ids=[1, 5],
        fc_norm=True,
        norm_output=True,
    ),
}
EACH_KIND = ["draft_model", "dflash2", "eagle3"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    torch.manual_seed(0)
    config = CONFIG | {"vocab_size": published.VOCAB, "num_hidden_layers": published.DEPTH}
    config["layer_types"] = ["linear_attention", *["full_attention"] * (published.DEPTH - 1)]
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**config)).eval()
    add_noise(model, is_gain=lambda name: "linear_attn.norm" in name)
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return folder, model


@pytest.fixture(scope="module")
def drafter(target, tmp_path_factory):
    @functools.cache
    def saved(name):
        torch.manual_seed(1)
        return (folder := tmp_path_factory.mktemp("drafter")), DRAFTERS[name](folder, target[1])

    return saved


def speculation_of(target, drafter, **keys):
    config = {"model": str(drafter), "num_speculative_tokens": DRAFTS} | keys
    settings = checked_settings({"model": str(target), "speculative_config": config})
    return choose_speculation(settings, read_spec(Config.of_model(target)), None, print)


@pytest.mark.parametrize("name", DRAFTERS)
@torch.no_grad()
def test_the_logits_are_those_of_its_makers_code(target, drafter, name):
    folder, their_logits = drafter(name)
    rig = Rig(target[0], speculation_of(target[0], folder), step_tokens=16)
    seen, is_block = rig.watch(), rig.drafter.is_block
    # A selector's scores follow its path, which their code takes greedily.
    ((made, _),) = rig.run([Sampling() if name.endswith("2") else SAMPLINGS[2]], count=24)
    tokens = torch.tensor([PROMPT + made])
    text = Text(tokens, target[1](tokens, output_hidden_states=True).hidden_states)
    assert len(seen) >= (5 if is_block else 15)
    for index in range(5 if is_block else 15):
        passes = seen[index if is_block else index - index % DRAFTS : index + 1]
        given = [token for _, own, _ in passes for token in own]
        expected = their_logits(text, passes[0][0], given)
        actual = seen[index][2][: len(expected)]
        torch.testing.assert_close(
            actual.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("name", EACH_KIND)
def test_the_text_is_the_plain_text(target, drafter, name):
    rig = Rig(target[0], speculation_of(target[0], drafter(name)[0]))
    assert_same(rig.run(SAMPLINGS), Rig(target[0], Speculation()).run(SAMPLINGS))
    rig.assert_some_held_and_some_not()


@runs_kernel
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", EACH_KIND if HAS_GPU else ["dflash2"])
def test_graphs_give_the_same_drafts_and_never_wait(target, drafter, name, monkeypatch):
    samplings, count = (SAMPLINGS, 40) if HAS_GPU else (SAMPLINGS[1:3], 3)
    speculation = speculation_of(target[0], drafter(name)[0])
    rigs = run_in_graphs_and_plainly(target[0], speculation, samplings, count, monkeypatch)
    ours, theirs = (one.runner.slots.state.next_tokens[:2, :-1] for one in rigs)
    assert ours.tolist() == theirs.tolist()


@on_the_cpu
@pytest.mark.parametrize(("name", "ranks"), [("draft_model", 2), ("dflash2", 3), ("eagle3", 2)])
def test_ranks_of_a_real_engine_keep_the_same_drafts(target, drafter, name, ranks):
    folder = drafter(name)[0]
    rig = Rig(target[0], speculation_of(target[0], folder))
    ((tokens, _),) = rig.run([Sampling(temperature=1.5, seed=4)], count=50)
    params = SamplingParams(temperature=1.5, seed=4, max_tokens=50, ignore_eos=True)
    flags = {"spec_model": folder, "spec_tokens": DRAFTS, "max_model_len": LENGTH}
    with LLM(target[0], tensor_parallel_size=ranks, dtype="float32", **flags) as llm:
        assert list(llm.generate(PROMPT, params)[0].outputs[0].token_ids) == tokens
        assert llm._front.dispatcher.tallies[0].drafts == Counter(rig.scheduler.take_drafts())


@pytest.mark.parametrize("name", ["dflash2", "speculators-eagle3.1"])
def test_random_weights_need_only_the_config(target, drafter, name, tmp_path):
    (tmp_path / "config.json").write_text((drafter(name)[0] / "config.json").read_text())
    speculation = speculation_of(target[0], drafter(name)[0])
    speculation = replace(speculation, drafter=replace(speculation.drafter, folder=str(tmp_path)))
    rig = Rig(target[0], speculation, load_format="dummy")
    seen = rig.watch()
    rig.run(SAMPLINGS[:1], count=4)
    assert seen and all(logits.max(1).values.isfinite().all() for _, _, logits in seen)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("dflash", {"hidden_size": 64}, "hidden size is 64, and the model's 32"),
        ("dflash", {"num_target_layers": 36}, "made for 36 layers"),
        ("dflash", {"vocab_size": 41}, "41 tokens"),
        ("dflash", {"dflash_config": {"mask_token_id": 40}}, "mask token"),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": [2, 7]}, "layers [1, 6]"),
        ("speculators-dflash", {"speculators_model_type": "dspark"}, "dspark drafters"),
        ("eagle3", {"target_hidden_size": 48}, "hidden size is 48"),
        ("draft_model", {"vocab_size": 41}, "41 tokens"),
        ("draft_model", CONFIG | {"model_type": "qwen3_5_text", "architectures": []}, "recurrent"),
        ("draft_model", {}, "model.safetensors"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, drafter, tmp_path, name, changes, reason):
    config = json.loads((drafter(name)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InspanError) as raised:
        speculation_of(target[0], tmp_path)
    assert f"The drafter {tmp_path}" in raised.value.seen and reason in raised.value.seen


def test_a_method_that_is_not_the_drafters_is_refused(target, drafter):
    with pytest.raises(InspanError, match="dflash, not eagle3"):
        speculation_of(target[0], drafter("dflash")[0], method="eagle3")


def test_a_machine_without_the_drafter_says_where_it_must_be(target, drafter, tmp_path):
    speculation = speculation_of(target[0], drafter("draft_model")[0])
    elsewhere = replace(speculation.drafter, folder=str(tmp_path / "gone"))
    with pytest.raises(InspanError, match="one path on every machine"):
        Rig(target[0], replace(speculation, drafter=elsewhere))


@on_the_cpu
def test_a_draft_model_with_less_padding_serves_a_model_that_takes_images(tmp_path):
    """The target's rope has axes, which the drafter's lacks."""
    (own := tmp_path / "drafter").mkdir()
    model = VisionModel("qwen3_5", tmp_path)
    model.save_weights()
    layers = published.LAYERS | {"vocab_size": len(model.tokenizer)}
    assert layers["vocab_size"] < model.config.text_config.vocab_size
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**layers)).save_pretrained(own)
    write_tokenizer(own, pieces=[f"piece{index}" for index in range(9)])
    flags = {"dtype": "float32", "tensor_parallel_size": 2, "max_model_len": 256}
    with pytest.raises(InspanError, match="mean something else"):
        LLM(tmp_path, spec_model=own, **flags)

    model.tokenizer.save_pretrained(own)
    prompt = {"prompt": f"See {model.mark}", "multi_modal_data": {"image": noise(90, 41)}}
    params = SamplingParams(temperature=2.0, seed=1, max_tokens=30, ignore_eos=True)
    with LLM(tmp_path, speculation=False, **flags) as llm:
        expected = llm.generate(prompt, params)[0].outputs[0].token_ids
    with LLM(tmp_path, spec_model=own, spec_tokens=DRAFTS, **flags) as llm:
        assert llm.generate(prompt, params)[0].outputs[0].token_ids == expected
        assert any(kept for _, kept in llm._front.dispatcher.tallies[0].drafts)
