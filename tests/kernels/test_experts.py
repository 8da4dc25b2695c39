import math

from torch import bfloat16, float16, float32

from inspan.kernels.moe import expert_routing, experts
from inspan.kernels.moe.expert_routing import Routing
from tests.kernels.support import assert_close, cases, gpu_only, ints, normal, runs_kernel


def random_layer(tokens, count, hidden, width, routing, dtype):
    layer = experts.Experts(
        normal(routing.held, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5),
        normal(routing.held, hidden, width, dtype=dtype, scale=width**-0.5),
        routing,
    )
    return normal(tokens, hidden, dtype=dtype), normal(tokens, count), layer


@runs_kernel
@cases(
    "tokens, count, hidden, width, routing, dtype",
    [
        (1, 6, 40, 24, Routing(3, False, 0, 6), float32),
        (37, 3, 32, 40, Routing(2, True, 0, 3), float32),
        (5, 8, 64, 64, Routing(2, True, 5, 3), float16),
        (70, 2, 64, 80, Routing(1, False, 0, 2), float16),
        gpu_only(1, 128, 2048, 768, Routing(8, True, 0, 128), bfloat16),
        gpu_only(300, 128, 2048, 768, Routing(8, True, 64, 64), bfloat16),
        gpu_only(3000, 8, 1024, 1000, Routing(2, True, 0, 8), bfloat16),
    ],
)
def test_kernels_match_reference(tokens, count, hidden, width, routing, dtype):
    x, logits, layer = random_layer(tokens, count, hidden, width, routing, dtype)
    stream = normal(tokens, hidden, dtype=dtype)
    expected = experts.reference(x.float(), logits, layer, None, None)
    assert expected.abs().max() > 0.1
    assert_close(experts.mix_experts(x, logits, layer, None, None), expected)
    expected += stream
    assert experts.mix_experts(x, logits, layer, ints([0] * tokens), stream) is stream
    assert_close(stream, expected)


@runs_kernel
@cases("tokens", [1, 5])
def test_biases_clamps_and_a_shared_expert(tokens):
    x, logits, layer = random_layer(tokens, 4, 32, 24, Routing(2, True, 0, 3), float32)
    logits[:, 0] = 9.0
    layer = layer._replace(
        gate_up_bias=normal(3, 48, scale=6), down_bias=normal(3, 32), activation="clamped_silu"
    )
    shared = normal(tokens, 32)
    expected = experts.reference(x, logits, layer, None, None, shared)
    assert_close(experts.mix_experts(x, logits, layer, None, None, shared), expected)


@runs_kernel
@cases(
    "count, routing, biased",
    [
        (12, Routing(3, True, 0, 12, sigmoid=True, groups=3, active_groups=2, scale=2.5), True),
        (20, Routing(4, False, 5, 10, groups=5, active_groups=2, scale=16.0), False),
        (7, Routing(2, True, 0, 7, sigmoid=True), True),
        gpu_only(256, Routing(8, True, 0, 256, True, None, 8, 4, 2.5), True),
    ],
)
def test_sigmoids_groups_and_score_biases(count, routing, biased):
    logits = normal(7, count)
    routing = routing._replace(score_bias=normal(count, scale=0.3) - 2 if biased else None)
    logits[-1] = math.nan
    ours = expert_routing.choose_experts(logits, routing, None)
    expected = expert_routing.reference(logits[:-1], routing)
    assert ours.experts[:-1].tolist() == expected.experts.tolist()
    assert_close(ours.shares[:-1], expected.shares)
    taken = [expert for expert in ours.experts[-1].tolist() if expert >= 0]
    assert len(set(taken)) == len(taken)  # an expert has room for each token only once


@runs_kernel
def test_a_shared_expert_without_a_gate():
    x, logits, layer = random_layer(1, 3, 32, 24, Routing(2, True, 0, 3), float32)
    layer, shared = layer._replace(shared_gated=False), normal(1, 32)
    expected = experts.reference(x, logits, layer, None, None) + shared
    assert_close(experts.mix_experts(x, logits, layer, None, None, shared), expected)


@runs_kernel
@cases("tokens", [1, 5])
def test_experts_without_a_gate_matrix(tokens):
    x, logits, layer = random_layer(tokens, 2, 32, 24, Routing(1, True, 0, 2), float32)
    up = layer.gate_up[:, :24].contiguous()
    layer, chosen = (
        layer._replace(gate_up=up, activation="squared_relu", gated=False),
        logits.argmax(1),
    )
    expected = (layer.down[chosen] @ (up[chosen] @ x[:, :, None]).relu().square())[:, :, 0]
    for mix in (experts.reference, experts.mix_experts):
        assert_close(mix(x, logits, layer, None, None), expected)


@runs_kernel
def test_padding_and_nan_rows_disturb_no_other():
    x, logits, layer = random_layer(3, 4, 32, 32, Routing(2, True, 0, 4), float32)
    expected = experts.reference(x[:1], logits[:1], layer, None, None)
    x[1] = logits[1] = math.nan
    out = experts.mix_experts(x, logits, layer, ints([0, 0, -1]), None)
    assert_close(out[:1], expected)
    assert not out[2].any()
