"""A delta net with random weights, and steps that mix every kind of row."""

import random

import torch

from inspan.kernels.delta import net
from inspan.kernels.delta.recurrent_state import LayerState, plan_reference, plan_states
from inspan.kernels.delta.weights import DeltaWeights
from tests.kernels.steps import make_step


class Case:
    """Some heads forget within a token, and others hardly at all."""

    State, reference, triton = LayerState, staticmethod(net.reference), staticmethod(net.delta_net)

    def __init__(self, key_heads, value_heads, key_size, value_size, taps, device="cpu"):
        self.device = device
        channels = 2 * key_heads * key_size + value_heads * value_size
        self.weights = DeltaWeights(
            key_heads,
            key_size,
            filters=self.normal(taps, channels) * taps**-0.5,
            log_rates=torch.linspace(-6, 1, value_heads, device=device),
            decay_bias=self.normal(value_heads),
            gain=1 + 0.2 * self.normal(value_size),
            eps=1e-3 / key_size,
        )

    def normal(self, *shape):
        return torch.randn(shape, device=self.device)

    def inputs(self, tokens):
        return self.normal(tokens, self.weights.sizes["WIDTH"])

    def state(self, cells, drafts=0):
        recent, memory, records = (
            self.normal(cells, *shape) for shape in self.weights.state_shapes(drafts)
        )
        return self.State(recent, 0.3 * memory, records)

    def layout(self, rows, padding=0, plan=plan_reference, decoding=None):
        """From each row's (cell, first position, tokens)."""
        cells = torch.arange(max(rows)[0] + 1, dtype=torch.int32, device=self.device)
        return plan(make_step(rows, self.device, padding, decoding), cells[:, None])

    def assert_matches_reference(self, kernel, inputs, rows, tolerance, padding=0):
        """Cells that no row names must not change, so there is one at each end."""
        plan = plan_states if kernel is self.triton else plan_reference
        state, layout = self.state(max(rows)[0] + 2), self.layout(rows, padding, plan)
        expected_state = self.State(*(part.clone() for part in state))
        expected = self.reference(inputs.float(), self.weights, expected_state, layout)
        actual = kernel(inputs, self.weights, state, layout)
        assert actual.dtype == inputs.dtype
        real = slice(token_count(rows))
        torch.testing.assert_close(
            actual[real].float(), expected[real], atol=tolerance, rtol=tolerance
        )
        assert torch.equal(state.recent, expected_state.recent)
        torch.testing.assert_close(
            state.memory, expected_state.memory, atol=tolerance, rtol=tolerance / 10
        )

    def assert_takes_drafts_back(self, kernel, drafts, dtype, tolerance, steps=5, cells=3):
        """Whatever is drafted and kept, each output is that of its text read afresh as a prompt."""
        plan = plan_states if kernel is self.triton else plan_reference
        rng, state = random.Random(drafts), self.state(cells + 1, drafts)
        state.recent.zero_(), state.memory.zero_(), state[2].fill_(torch.nan)
        texts, kept = [self.inputs(0).to(dtype)] * cells, [0] * cells
        for step in range(steps):
            waiting = [cell for cell in range(cells) if not len(texts[cell])]
            ready = [cell for cell in range(cells) if cell not in waiting]
            decoding = rng.sample(ready, len(ready) - (len(ready) > 2 and step % 2))
            counts = {
                cell: 1 + rng.choice([0, drafts, rng.randint(1, drafts)]) for cell in decoding
            }
            if step == 1:
                counts[decoding[0]] = 1 + drafts
            counts |= {cell: 1 + cell * (drafts + 2) for cell in waiting[-2:]}
            rows = [(cell + 1, len(texts[cell]), count) for cell, count in counts.items()]
            layout = self.layout(rows, 1, plan, len(decoding))
            layout.kept[:-1] = torch.tensor([kept[cell] for cell in decoding])
            inputs = self.inputs(token_count(rows) + 1).to(dtype)
            inputs[-1] = torch.nan
            outputs = kernel(inputs, self.weights, state, layout)
            parts = (part[:-1].split(list(counts.values())) for part in (inputs, outputs))
            for cell, own, actual in zip(counts, *parts, strict=True):
                text = torch.cat([texts[cell], own])
                expected = self._as_prompt(text)[-len(own) :]
                torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
                if cell in decoding:
                    kept[cell] = rng.choice([len(own) - 1, rng.randrange(len(own))])
                    text = text[: len(texts[cell]) + 1 + kept[cell]]
                texts[cell] = text
        assert not state.recent[0].any() and not state.memory[0].any()
        assert state[2][0].isnan().all()

    def _as_prompt(self, text):
        state = self.State(*map(torch.zeros_like, self.state(1)))
        layout = self.layout([(0, 0, len(text))], decoding=0)
        return self.reference(text.float(), self.weights, state, layout)


DECODING = [(3, 0, 1), (1, 6, 1), (2, 1001, 1)]
MIXED = [(4, 9, 1), (1, 0, 70), (5, 3, 1), (2, 18, 2), (3, 5, 33)]


def token_count(rows):
    return sum(count for _, _, count in rows)
