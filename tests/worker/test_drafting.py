"""Drafts change no token, and Qwen3.5's head drafts as transformers' does."""

import contextlib

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from inspan.checkpoint.config import Config
from inspan.core.messages import Load, Model
from inspan.core.ranks import LinkRoute, Placement
from inspan.core.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.core.speculation import DraftCosts, Lookup, Mtp, Speculation
from inspan.families import read_spec
from inspan.kernels.suite import REFERENCE, TRITON
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.device import Device
from inspan.worker.draft_costs import measure_drafts
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.drafters import load_drafter
from inspan.worker.step.rows import Bucket
from inspan.worker.step.runner import Runner
from tests.capacities import make_capacity
from tests.kernels.support import DEVICE, HAS_GPU, runs_kernel
from tests.parity.support import add_noise
from tests.worker.capturing import able_to_capture

VOCAB, LENGTH = 12, 96
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    "mtp_num_hidden_layers": 1,
}
STORED_AS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
LOOKUPS = Speculation(3, is_fixed=True, lookup=Lookup(1, 4))
HEAD = Speculation(3, is_fixed=True, drafter=Mtp())
BOTH = replace(HEAD, lookup=Lookup(3, 4))
PROMPT = [(position * position) % VOCAB for position in range(37)]
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=3.0, seed=1, top_k=8),
    Sampling(temperature=3.0, seed=2, logprobs=2, frequency_penalty=0.7, repetition_penalty=1.2),
    Sampling(temperature=3.0, seed=3, min_tokens=9, stop_tokens=frozenset({1, 2, 3})),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**CONFIG)).eval()
    add_noise(model, is_gain=lambda name: "linear_attn.norm" in name)
    model.save_pretrained(folder)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel(model, 1).eval()
    add_noise(head.layers, is_gain=lambda name: False)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.layers[0].state_dict().items():
        module, rest = name.split(".", 1)
        tensors[f"mtp.{STORED_AS[module]}.{rest}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    return folder, model, head


class Rig:
    def __init__(self, folder, speculation, kernels=REFERENCE, step_tokens=24, notify=print):
        spec = read_spec(Config.of_model(folder))
        self.device = Device(DEVICE, "", 1, kernels, "float32")
        weights = Weights(CheckpointWeights.of_model(folder, spec), torch.float32, DEVICE)
        decoder = Decoder(spec, kernels, weights, LENGTH, torch.float32)
        model = Model(str(folder), spec, speculation=speculation)
        load = Load(Settings(model=""), model, Placement(0, (), 1, b""), LinkRoute())
        self.drafter = speculation.drafter and load_drafter(
            load, self.device, decoder, LENGTH, lambda _: id, notify
        )
        self.capacity = make_capacity(
            LENGTH, 4, step_tokens, 4, 100, states=8, drafts=speculation.drafts
        )
        self.runner = Runner(
            decoder, self.device, None, self.capacity, None, speculation, self.drafter
        )
        self.runner.pools.allocate(self.capacity.pools)
        trims = bool(self.runner.drafting and self.runner.drafting.trims)
        self.scheduler = Scheduler(self.capacity, draft_costs=DraftCosts(speculation, trims))

    def run(self, samplings, count=20, launching=contextlib.nullcontext):
        """Each request's tokens and scores. As in an engine, two steps are in flight."""
        made, pending = [([], []) for _ in samplings], []
        for index, sampling in enumerate(samplings):
            self.scheduler.add(Request(index, PROMPT[index:], count, sampling))
        while True:
            while len(pending) < 2 and (plan := self.scheduler.plan()):
                with launching():
                    launched = self.runner.launch(plan)
                pending.append(self.runner.collect(launched))
            if not pending:
                return made
            for output in self.scheduler.complete(pending.pop(0)):
                made[output.request_id][0].extend(output.tokens)
                made[output.request_id][1].extend(one.logprob for one in output.logprobs or ())

    def assert_some_held_and_some_not(self):
        drafts = self.scheduler.take_drafts()
        assert any(kept > 1 for _, kept in drafts) and any(kept < n for n, kept in drafts)


def assert_same(actual, expected):
    for (tokens, scores), (expected_tokens, expected_scores) in zip(actual, expected, strict=True):
        assert tokens == expected_tokens
        assert scores == pytest.approx(expected_scores, abs=1e-3)


@pytest.mark.parametrize("speculation", [LOOKUPS, HEAD, BOTH], ids=["lookups", "head", "both"])
def test_the_text_is_the_plain_text(saved, speculation):
    rig = Rig(saved[0], speculation)
    assert_same(rig.run(SAMPLINGS), Rig(saved[0], Speculation()).run(SAMPLINGS))
    rig.assert_some_held_and_some_not()


@runs_kernel
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_in_graphs_too_and_no_step_waits_for_the_device(saved, monkeypatch):
    samplings, count = (SAMPLINGS, 40) if HAS_GPU else (SAMPLINGS[1:3], 6)
    expected = Rig(saved[0], Speculation()).run(samplings, count)
    with able_to_capture(monkeypatch) as launching:
        rig = Rig(saved[0], BOTH, TRITON, step_tokens=40)
        for bucket in Bucket(16, 4, 2, 4), Bucket(8, 4, 0, 8), Bucket(2, 2, 0, 2):
            rig.runner.capture(bucket)
        assert_same(rig.run(samplings, count, launching), expected)
    assert any(kept for _, kept in rig.scheduler.take_drafts())


@pytest.mark.parametrize("step_tokens", [7, 64])
@torch.inference_mode()
def test_the_head_gives_the_logits_of_transformers(saved, step_tokens):
    folder, model, head = saved
    rig, seen = Rig(folder, HEAD, step_tokens=step_tokens), []
    draft = rig.drafter.draft

    def watched(step, pick, links):
        given = int(step.positions[0]), int(step.tokens[0])
        return draft(step, lambda logits: seen.append((*given, logits[0])) or pick(logits), links)

    rig.drafter.draft = watched
    ((tokens, _),) = rig.run(SAMPLINGS[2:3])
    rig.assert_some_held_and_some_not()
    text = torch.tensor([PROMPT + tokens])
    states = model.model(text).last_hidden_state
    for index, (position, token, logits) in enumerate(seen[:12]):
        if index % HEAD.drafts == 0:
            inputs, hidden = text[:, 1 : position + 1], states[:, : position + 1]
        inputs = torch.cat([inputs, torch.tensor([[token]])], dim=1)
        places = torch.arange(position + 1).expand(3, 1, -1)
        out = head.forward_layer(0, hidden, places, None, input_ids=inputs)
        torch.testing.assert_close(logits.cpu(), model.lm_head(out[0, -1]), atol=1e-3, rtol=0)
        hidden = torch.cat([hidden, out[:, -1:]], dim=1)


def test_a_checkpoint_that_has_lost_its_head_still_serves(saved, tmp_path):
    tensors, said = load_file(saved[0] / "model.safetensors"), []
    save_file({k: v for k, v in tensors.items() if "mtp" not in k}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((saved[0] / "config.json").read_text())
    assert Rig(tmp_path, BOTH, notify=said.append).drafter is None
    assert "without the MTP head" in said[0] and "mtp." in said[0]


def test_measuring_the_costs_leaves_nothing_behind(saved):
    free = replace(BOTH, is_fixed=False)
    rig = Rig(saved[0], free)
    costs = measure_drafts(rig.runner, rig.device, rig.capacity, free, weight_bytes=1 << 20)
    assert costs.tokens[0] == 1 and costs.tokens[-1] > rig.capacity.decoded_tokens
    assert list(costs.seconds) == sorted(costs.seconds) and costs.pass_seconds > 0
    rig.scheduler = Scheduler(rig.capacity, draft_costs=costs)
    assert_same(rig.run(SAMPLINGS), Rig(saved[0], Speculation()).run(SAMPLINGS))
