import itertools

import pytest
import torch
from transformers import NemotronHConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

from inspan.kernels.mamba import mixer
from inspan.kernels.mamba.weights import MambaState, MambaWeights
from tests.kernels import delta_cases
from tests.kernels.delta_cases import DECODING, MIXED, token_count
from tests.kernels.support import DEVICE, cases, gpu_only, runs_kernel

# Groups, heads, the size of a key and of a value, and taps.
SMALL, ODD, NANO, H_56B_ON_FOUR = (
    (1, 2, 16, 16, 4),
    (2, 2, 40, 36, 3),
    (8, 64, 128, 64, 4),
    (2, 64, 256, 64, 4),
)
TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 0.15}


class Case(delta_cases.Case):
    State, reference, triton = MambaState, staticmethod(mixer.reference), staticmethod(mixer.mamba)

    def __init__(self, groups, heads, key_size, value_size, taps, device="cpu"):
        self.device = device
        channels = 2 * groups * key_size + heads * value_size
        self.weights = MambaWeights(
            groups,
            key_size,
            filters=self.normal(taps, channels) * taps**-0.5,
            filter_bias=0.3 * self.normal(channels),
            log_rates=torch.linspace(-4, 2, heads, device=device),
            step_bias=0.5 * self.normal(heads) - 2,
            skip=self.normal(heads),
            gain=1 + 0.2 * self.normal(heads * value_size),
            eps=1e-2,
        )


@torch.no_grad()
def test_the_reference_in_pieces_matches_transformers_layer():
    case = Case(2, 6, 12, 8, 4)
    weights = case.weights
    sizes = {"n_groups": 2, "mamba_num_heads": 6, "ssm_state_size": 12, "mamba_head_dim": 8}
    config = NemotronHConfig(hidden_size=32, layer_norm_epsilon=weights.eps, **sizes)
    layer = NemotronHMamba2Mixer(config, 0).eval()
    layer.out_proj = torch.nn.Identity()
    filters = torch.cat([weights.filters, weights.filter_bias[None]]).split([24, 24, 48], 1)
    filters = torch.cat(filters[::-1], 1)
    layer.conv1d.weight.copy_(filters[:-1].T[:, None])
    layer.conv1d.bias.copy_(filters[-1])
    layer.A_log.copy_(weights.log_rates)
    layer.dt_bias.copy_(weights.step_bias)
    layer.D.copy_(weights.skip)
    layer.norm.weight.copy_(weights.gain)
    x = 2 * torch.randn(150, 32)
    *parts, steps = layer.in_proj(x).split([48, 48, 24, 24, 6], 1)
    inputs = torch.cat([*parts[::-1], steps], 1)

    state = MambaState(*map(torch.zeros_like, case.state(1)))
    pieces = [
        mixer.reference(inputs[start:stop], weights, state, case.layout([(0, start, stop - start)]))
        for start, stop in itertools.pairwise([0, 1, 3, 4, 5, 10, 147, 148, 150])
    ]
    torch.testing.assert_close(torch.cat(pieces), layer(x[None])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes, drafts", [(SMALL, 1), (ODD, 3), ((1, 1, 8, 8, 1), 31)])
def test_the_reference_takes_drafts_back(sizes, drafts):
    Case(*sizes).assert_takes_drafts_back(mixer.reference, drafts, torch.float32, 2e-4, steps=20)


@runs_kernel
@cases(
    "sizes, dtype, rows",
    [
        (SMALL, torch.float16, [(4, 9, 1), (1, 0, 35), (2, 18, 2)]),
        (ODD, torch.float32, [(4, 9, 1), (1, 5, 18)]),
        gpu_only(NANO, torch.bfloat16, DECODING),
        gpu_only(NANO, torch.bfloat16, [*MIXED, (6, 77, 1000)]),
        gpu_only(NANO, torch.float32, MIXED),
        gpu_only(H_56B_ON_FOUR, torch.float16, [*MIXED, (6, 77, 1000)]),
        gpu_only(ODD, torch.bfloat16, MIXED),
    ],
)
def test_rows_of_uneven_length_with_padding(sizes, dtype, rows):
    case = Case(*sizes, DEVICE)
    inputs = case.inputs(token_count(rows) + 1).to(dtype)
    inputs[-1] = torch.nan
    case.assert_matches_reference(mixer.mamba, inputs, rows, TOLERANCES[dtype], padding=1)


@runs_kernel
@cases(
    "sizes, dtype, drafts",
    [
        ((1, 2, 12, 20, 2), torch.float32, 2),
        gpu_only(NANO, torch.bfloat16, 7),
        gpu_only(H_56B_ON_FOUR, torch.float32, 3),
    ],
)
def test_drafts_are_taken_back(sizes, dtype, drafts):
    steps, cells = (5, 2) if DEVICE.type == "cpu" else (12, 6)
    case = Case(*sizes, DEVICE)
    case.assert_takes_drafts_back(mixer.mamba, drafts, dtype, TOLERANCES[dtype], steps, cells)
