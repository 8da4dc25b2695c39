"""A delta net with random weights, and steps that mix every kind of row."""

import torch

from inspan.kernels.delta import net
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.recurrent_state import LayerState, plan_reference, plan_states
from tests.kernels.steps import make_step


class Case:
    """Some heads forget within a token, and others hardly at all."""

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

    def state(self, cells):
        weights = self.weights
        memory = self.normal(cells, weights.value_heads, weights.key_size, weights.value_size)
        return LayerState(self.normal(cells, *weights.filters.shape), 0.3 * memory)

    def layout(self, rows, padding=0, plan=plan_reference):
        """From each row's (cell, first position, tokens)."""
        cells = torch.arange(max(rows)[0] + 1, dtype=torch.int32, device=self.device)
        return plan(make_step(rows, self.device, padding), cells[:, None])

    def assert_matches_reference(self, kernel, inputs, rows, tolerance, padding=0):
        """Cells that no row names must not change, so there is one at each end."""
        plan = plan_states if kernel is net.delta_net else plan_reference
        state, layout = self.state(max(rows)[0] + 2), self.layout(rows, padding, plan)
        expected_state = LayerState(*(part.clone() for part in state))
        expected = net.reference(inputs.float(), self.weights, expected_state, layout)
        actual = kernel(inputs, self.weights, state, layout)
        assert actual.dtype == inputs.dtype
        real = slice(token_count(rows))
        torch.testing.assert_close(
            actual[real].float(), expected[real], atol=tolerance, rtol=tolerance
        )
        assert torch.equal(state.recent, expected_state.recent)
        torch.testing.assert_close(state.memory, expected_state.memory, atol=tolerance, rtol=0)


DECODING = [(3, 0, 1), (1, 6, 1), (2, 1001, 1)]
MIXED = [(4, 9, 1), (1, 0, 70), (5, 3, 1), (2, 18, 2), (3, 5, 33)]


def token_count(rows):
    return sum(count for _, _, count in rows)
