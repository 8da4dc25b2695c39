import torch

from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.norm import Norm
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints
from tests.kernels.packings import empty_packed, with_order

HIDDEN = 4096


def launch_one_token():
    """With fp8 and IQ4, these have every plane and every kind of level."""
    for name in ("Q2_K", "Q6_K"):
        TRITON.fused_product(halves(1, HIDDEN), empty_packed(name, HIDDEN, HIDDEN), None)
    gate_up, norm = empty_packed("AWQ", 28672, HIDDEN), Norm(halves(HIDDEN), 1e-5)
    TRITON.fused_product(halves(1, HIDDEN), gate_up, None, norm, gated=True)
    TRITON.embed(ints(4), empty_packed("Q4_K", 128256, HIDDEN), torch.bfloat16)


def launch_product(name, tokens):
    TRITON.product(halves(tokens, HIDDEN), empty_packed(name, 28672, HIDDEN), None, gated=True)


def launch_shared_scales():
    TRITON.fused_product(halves(1, HIDDEN), empty_packed("IQ4_XS", HIDDEN, HIDDEN), None)


def launch_grids():
    TRITON.fused_product(halves(1, HIDDEN), empty_packed("IQ2_XS", HIDDEN, HIDDEN), None)


def launch_several_tokens():
    launch_product("Q6_K", 64)
    ordered = with_order(empty_packed("AWQ", HIDDEN, HIDDEN), HIDDEN)
    TRITON.product(halves(512, HIDDEN), ordered, None)


def launch_fp8():
    TRITON.fused_product(halves(1, HIDDEN), empty_packed("fp8", HIDDEN, HIDDEN), None)
    TRITON.product(halves(128, HIDDEN), empty_packed("fp8_blocks", HIDDEN, HIDDEN), None)


def launch_experts():
    gate_up, down = empty_packed("MXFP4", 32, 5760, 2880), empty_packed("MXFP4", 32, 2880, 2880)
    biases = halves(32, 5760), halves(32, 2880)
    layer = Experts(gate_up, down, Routing(4, True, 0, 32), *biases, "clamped_silu")
    TRITON.mix_experts(halves(4, 2880), halves(4, 32), layer, ints(4), None, None)


CASES = {
    "packed, one token": launch_one_token,
    "packed, shared scales": launch_shared_scales,
    "packed, the loop of Q4_K": lambda: launch_product("Q4_K", 4),
    "packed, several tokens": launch_several_tokens,
    "packed, a grid": launch_grids,
    "NVFP4": lambda: launch_product("NVFP4", 4),
    "fp8 weights": launch_fp8,
    "MXFP4 experts": launch_experts,
}
