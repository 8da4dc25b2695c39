import itertools

import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from inspan.kernels.delta import gates, net, rule
from inspan.kernels.delta.recurrent_state import LayerState
from inspan.kernels.toolchain import Target
from tests.kernels.delta_cases import DECODING, MIXED, Case, token_count
from tests.kernels.support import DEVICE, cases, gpu_only, runs_kernel

# Key heads, value heads, the size of each, and taps.
SMALL, ODD, QWEN_9B, QWEN_27B, QWEN_27B_ON_FOUR = (
    (1, 2, 16, 16, 4),
    (2, 2, 12, 20, 3),
    (16, 32, 128, 128, 4),
    (16, 48, 128, 128, 4),
    (4, 12, 128, 128, 4),
)
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.mark.parametrize("sizes", [(2, 6, 16, 8, 4), ODD, (1, 1, 8, 8, 1)])
@torch.no_grad()
def test_the_reference_in_pieces_matches_transformers_layer(sizes):
    case = Case(*sizes)
    weights = case.weights
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    settings = {f"linear_{name}": size for name, size in zip(names, sizes, strict=True)}
    config = Qwen3_5TextConfig(hidden_size=32, rms_norm_eps=weights.eps, **settings)
    layer = modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0)
    layer.out_proj = torch.nn.Identity()
    layer.conv1d.weight.copy_(weights.filters.T[:, None])
    layer.A_log.copy_(weights.log_rates)
    layer.dt_bias.copy_(weights.decay_bias)
    layer.norm.weight.copy_(weights.gain)
    x = 2 * torch.randn(150, 32)
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    inputs = torch.cat([project(x) for project in projections], dim=1)

    state = LayerState(*map(torch.zeros_like, case.state(1)))
    pieces = [
        net.reference(inputs[start:stop], weights, state, case.layout([(0, start, stop - start)]))
        for start, stop in itertools.pairwise([0, 1, 3, 4, 5, 10, 147, 148, 150])
    ]
    torch.testing.assert_close(torch.cat(pieces), layer(x[None])[0], atol=1e-4, rtol=1e-4)


def test_the_chunked_reference_matches_transformers_recurrence():
    case = Case(2, 2, 16, 8, 4)
    inputs, memory = case.inputs(100), case.state(1).memory
    queries, keys = torch.nn.functional.normalize(torch.randn(2, 1, 100, 2, 16), dim=-1)
    values = torch.randn(1, 100, 2, 8)
    write, log_kept = gates.reference(inputs, case.weights)
    expected, expected_memory = modeling_qwen3_5.torch_recurrent_gated_delta_rule(
        queries * 4, keys, values, log_kept[None], write[None], memory.clone(), True
    )
    mixed = torch.cat([part[0].flatten(1) for part in (queries, keys, values)], dim=1)
    actual = rule.reference(mixed, inputs, case.weights, memory[0])
    torch.testing.assert_close(actual, expected[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(memory, expected_memory, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes, drafts", [(SMALL, 1), (ODD, 3), ((1, 1, 8, 8, 1), 31)])
def test_the_reference_takes_drafts_back(sizes, drafts):
    Case(*sizes).assert_takes_drafts_back(net.reference, drafts, torch.float32, 2e-4, steps=20)


REAL_SHAPES = [
    gpu_only(QWEN_9B, torch.bfloat16),
    gpu_only(QWEN_27B_ON_FOUR, torch.float16),
    gpu_only(QWEN_27B_ON_FOUR, torch.float32),
    gpu_only(ODD, torch.bfloat16),
]


@runs_kernel
@cases("sizes, dtype", [(SMALL, torch.float16), (ODD, torch.float32), *REAL_SHAPES])
def test_decoding_with_padding_rows(sizes, dtype):
    case = Case(*sizes, DEVICE)
    inputs = case.inputs(len(DECODING) + 1).to(dtype)
    inputs[-1] = torch.nan
    case.assert_matches_reference(net.delta_net, inputs, DECODING, TOLERANCES[dtype], padding=1)


@runs_kernel
@cases("sizes, dtype", [(SMALL, torch.float16), (ODD, torch.float32), *REAL_SHAPES])
def test_rows_of_uneven_length(sizes, dtype):
    case = Case(*sizes, DEVICE)
    rows = MIXED if DEVICE.type == "cpu" else [*MIXED, (6, 77, 1000), (7, 0, 128)]
    inputs = case.inputs(token_count(rows) + 1).to(dtype)
    case.assert_matches_reference(net.delta_net, inputs, rows, TOLERANCES[dtype], padding=1)


@runs_kernel
@cases(
    "sizes, dtype, drafts",
    [
        (SMALL, torch.float16, 7),
        ((1, 1, 12, 20, 3), torch.float32, 2),
        gpu_only(QWEN_27B, torch.bfloat16, 3),
        gpu_only(QWEN_27B, torch.bfloat16, 7),
        gpu_only(QWEN_27B, torch.float32, 7),
        gpu_only(QWEN_27B_ON_FOUR, torch.float16, 31),
    ],
)
def test_drafts_are_taken_back(sizes, dtype, drafts):
    steps, cells = (6, 2) if DEVICE.type == "cpu" else (16, 8)
    case = Case(*sizes, DEVICE)
    case.assert_takes_drafts_back(net.delta_net, drafts, dtype, TOLERANCES[dtype], steps, cells)


@runs_kernel
@cases("sizes, dtype", [(SMALL, torch.float16), gpu_only(QWEN_9B, torch.float16)])
def test_one_token_repeated_through_the_longest_chunk(sizes, dtype, monkeypatch):
    """Equal keys that are written in full and never decay make the hardest system to solve.

    Every token's rounding leans the same way, so it adds up.
    """
    if DEVICE.type == "cpu":
        monkeypatch.setattr(rule, "target", lambda: Target(hopper=True))
    case = Case(*sizes, DEVICE)
    token = case.inputs(1)
    write, decay = token[0, -2 * case.weights.value_heads :].chunk(2)
    write[:], decay[:] = 8, -20
    inputs = token.repeat(100, 1).to(dtype)
    case.assert_matches_reference(net.delta_net, inputs, [(1, 0, 100)], tolerance=0.1)
