"""A scheduler and a runner in this process, on a tiny Qwen3.5 with drafts."""

import contextlib

import pytest
import torch

from inspan.checkpoint.config import Config
from inspan.core.model.speculation import DraftCosts
from inspan.core.protocol.messages import Load, Model
from inspan.core.protocol.ranks import Placement
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.families import read_spec
from inspan.kernels.suite import REFERENCE, TRITON
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.device import Device
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.drafters import load_drafter
from inspan.worker.step.rows import Bucket
from inspan.worker.step.runner import Runner
from tests.capacities import make_capacity
from tests.kernels.support import DEVICE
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
PROMPT = [(position * position) % VOCAB for position in range(37)]
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=3.0, seed=1, top_k=8),
    Sampling(temperature=3.0, seed=2, logprobs=2, frequency_penalty=0.7, repetition_penalty=1.2),
    Sampling(temperature=3.0, seed=3, min_tokens=9, stop_tokens=frozenset({1, 2, 3})),
]


class Rig:
    def __init__(
        self, folder, speculation, kernels=REFERENCE, step_tokens=24, notify=print, **settings
    ):
        spec = read_spec(Config.of_model(folder))
        self.device = Device(DEVICE, "", 1, kernels, "float32")
        weights = Weights(CheckpointWeights.of_model(folder, spec), torch.float32, DEVICE)
        decoder = Decoder(spec, kernels, weights, LENGTH, torch.float32)
        model = Model(str(folder), spec, speculation=speculation)
        load = Load(Settings(model="", **settings), model, Placement(0, (), 1, b""), {})
        self.drafter = speculation.drafter and load_drafter(
            load, self.device, decoder, LENGTH, lambda _: id, notify
        )
        own = getattr(speculation.drafter, "spec", spec)
        window = max(getattr(layer.mixer, "window", 0) for layer in spec.layers + own.layers)
        self.capacity = make_capacity(
            LENGTH, 4, step_tokens, 4, 100, window, 100, states=8, drafts=speculation.drafts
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

    def watch(self):
        """For each of the drafter's passes from now on: its first position, tokens and logits."""
        draft, seen = self.drafter.draft, []

        def watched(step, pick, links):
            seen.append(own := [int(step.positions[0]), step.tokens.tolist(), None])

            def picking(logits):
                own[2] = logits.cpu().clone()
                return pick(logits)

            return draft(step, picking, links)

        self.drafter.draft = watched
        return seen

    def assert_some_held_and_some_not(self):
        drafts = self.scheduler.take_drafts()
        assert any(kept > 1 for _, kept in drafts) and any(kept < n for n, kept in drafts)


def run_in_graphs_and_plainly(folder, speculation, samplings, count, monkeypatch):
    """Both rigs, which have made the same text and kept the same drafts."""
    plain = Rig(folder, speculation, step_tokens=80)
    expected = plain.run(samplings, count)
    with able_to_capture(monkeypatch) as launching:
        rig = Rig(folder, speculation, TRITON, step_tokens=80)
        rig.runner.capture(Bucket(12, 4, 0, 12))
        assert_same(rig.run(samplings, count, launching), expected)
    assert rig.scheduler.take_drafts() == plain.scheduler.take_drafts()
    return rig, plain


def assert_same(actual, expected):
    for (tokens, scores), (expected_tokens, expected_scores) in zip(actual, expected, strict=True):
        assert tokens == expected_tokens
        assert scores == pytest.approx(expected_scores, abs=1e-3)
