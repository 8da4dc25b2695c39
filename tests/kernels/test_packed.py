"""Products with packed weights against the same products with the weights unpacked."""

from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels import embed
from inspan.kernels.linear import matvec, product
from inspan.kernels.moe import experts
from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.norm import Norm
from inspan.kernels.packed import fp8_inputs, tile_sums
from inspan.kernels.packed.layout import unpacked
from inspan.kernels.packed.tile_sums import PackedTile
from inspan.kernels.packed.unpack import unpack_rows
from inspan.kernels.toolchain import Target, target
from tests.kernels.packings import FORMS, empty_packed, random_packed, with_order
from tests.kernels.support import (
    DEVICE,
    HAS_GPU,
    assert_close,
    cases,
    gpu_only,
    ints,
    normal,
    runs_kernel,
)


def packed(name, *shape):
    return random_packed(name, *shape, device=DEVICE)


def wide(tensor):
    return None if tensor is None else tensor.to(float32, copy=True)


def as_multiplied(x, weight):
    """The inputs as the card's product will see them."""
    if not fp8_inputs.multiplies_in_fp8(x, weight):
        return x.float()
    return restored(*fp8_inputs.inputs_for(x, weight))


def restored(rounded, scales):
    """With `fnuz`, the scales also make up for the weights, whose bytes are worth half there."""
    return rounded.float() * scales[:, None] / (2 if rounded.dtype == torch.float8_e4m3fnuz else 1)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_either_fp8_type_restores_the_inputs(fp8, monkeypatch):
    def launch(kernel, grid, x, out, scales, fixed_scale, WORTH, **_):
        out.copy_(x / fixed_scale * WORTH)
        scales.fill_(fixed_scale / WORTH**2)

    monkeypatch.setattr(fp8_inputs, "target", lambda: Target(fp8=fp8))
    monkeypatch.setattr(fp8_inputs, "launch", launch)
    weight = replace(random_packed("fp8", 1, 32), input_scale=2.0**-7)
    x = torch.tensor([[1, -3, 0.25]], dtype=float16)
    assert as_multiplied(x, weight).tolist() == x.tolist()


@runs_kernel
@pytest.mark.parametrize("name", FORMS)
def test_unpacking_gives_the_references_values(name):
    matrix = packed(name, 12, 608)
    expected = unpacked(matrix)[2:11]
    torch.testing.assert_close(unpack_rows(matrix, 2, 9, float32), expected, atol=1e-7, rtol=1e-6)


@runs_kernel
@cases(
    "name, rows, columns, dtype, fusions",
    [
        *((name, 3, 608, float32, "") for name in FORMS),
        ("Q4_K", 9, 1280, float32, ""),
        ("Q5_1", 9, 1152, float32, ""),
        ("AWQ", 6, 2176, float16, "norm bias gate"),
        ("Q4_0", 5, 96, float32, "norm order add"),
        gpu_only("AWQ", 28672, 4096, bfloat16, "norm gate"),
        gpu_only("Q4_K", 4096, 14336, bfloat16, "add"),
        gpu_only("Q6_K", 1024, 4096, bfloat16, "norm"),
        gpu_only("fp8", 6144, 4096, bfloat16, "norm bias"),
    ],
)
def test_one_token(name, rows, columns, dtype, fusions):
    weight, gated = packed(name, rows, columns), "gate" in fusions
    if "order" in fusions:
        columns -= 20
        weight = with_order(weight, columns)
    x = normal(1, columns, dtype=dtype)
    bias = normal(rows, dtype=dtype) if "bias" in fusions else None
    norm = Norm(normal(columns, dtype=dtype), 0.1) if "norm" in fusions else None
    add_to = normal(1, rows, dtype=dtype) if "add" in fusions else None
    expected = matvec.reference(x.float(), weight, wide(bias), norm, gated, wide(add_to))
    assert_close(matvec.matvec(x, weight, bias, norm, gated, add_to), expected)


@runs_kernel
@cases(
    "name, tokens, rows, columns, dtype, fusions",
    [
        ("Q4_K", 3, 70, 256, float16, "bias parts"),
        ("AWQ", 70, 20, 160, float16, "bias gate order"),
        ("Q6_K", 300, 12, 96, float16, "bias gate"),
        ("fp8", 3, 12, 96, float32, "order"),
        gpu_only("Q4_K", 64, 28672, 4096, bfloat16, "gate"),
        gpu_only("Q6_K", 200, 4096, 14336, bfloat16, "parts"),
        gpu_only("MXFP4", 9, 1000, 2880, bfloat16, "bias"),
        gpu_only("AWQ", 1000, 28672, 4096, bfloat16, "bias"),
        gpu_only("fp8", 64, 28672, 4096, bfloat16, "gate"),
        gpu_only("fp8", 5, 4096, 14336, bfloat16, "parts"),
        gpu_only("fp8", 1000, 6144, 4096, bfloat16, "bias"),
        gpu_only("fp8", 300, 1000, 576, float16, "bias"),
        gpu_only("fp8_blocks", 1000, 4096, 2880, bfloat16, "gate"),
    ],
)
def test_several_tokens(name, tokens, rows, columns, dtype, fusions):
    weight, gated = packed(name, rows, columns), "gate" in fusions
    if "order" in fusions:
        weight = with_order(weight, columns)
    x = normal(tokens, columns, dtype=dtype, scale=0.3)
    bias = normal(rows, dtype=dtype) if "bias" in fusions else None
    expected = product.reference(as_multiplied(x, weight), weight, wide(bias), gated)
    actual = product.product(x, weight, bias, gated, "parts" in fusions)
    if fp8_inputs.multiplies_in_fp8(x, weight):  # fp8 units add with fewer bits
        dtype = bfloat16
    assert_close((actual.sum(0) if actual.ndim == 3 else actual).to(dtype), expected)


def assert_exact_but_for_rounding(x, weight, bias=None, gated=False):
    """A scale that is wrong by a hundredth must fail, and so must rounding that leans one way."""
    expected = product.reference(as_multiplied(x, weight), weight, wide(bias), gated)
    actual = product.product(x, weight, bias, gated).float()
    most = 6e-3 if x.dtype == bfloat16 else 2e-3
    assert (actual - expected).norm() < most * expected.norm() < (actual - 1.01 * expected).norm()
    assert abs((actual * expected).sum() / expected.square().sum() - 1) < 1e-3


@runs_kernel
@pytest.mark.parametrize("name", FORMS)
@cases("tokens, dtype", [(5, float16), gpu_only(8, bfloat16), gpu_only(20, bfloat16)])
def test_every_format_on_the_matrix_units(name, tokens, dtype, monkeypatch):
    monkeypatch.setattr(fp8_inputs, "multiplies_in_fp8", lambda *_: False)
    rows, columns = (520, 2400) if HAS_GPU else (24, 160)
    assert_exact_but_for_rounding(normal(tokens, columns, dtype=dtype), packed(name, rows, columns))


@runs_kernel
@cases(
    "tile, dtype",
    [
        (PackedTile(8, 16, 64, 1), float16),
        (PackedTile(16, 128, 128, 1), float16),
        gpu_only(PackedTile(8, 32, 256, 2), bfloat16),
        gpu_only(PackedTile(64, 256, 256, 1), bfloat16),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_other_tiles(tile, dtype, gated, monkeypatch):
    if tile.tokens == 8 and torch.version.hip:
        pytest.skip("AMD's cards do not use such a tile")
    monkeypatch.setattr(product, "packed_tile_for", lambda *_: tile)
    monkeypatch.setattr(product, "_room", lambda *_: 1)  # so that the gate is in the same kernel
    rows = 600 if HAS_GPU else 40
    x, bias = normal(11, 352, dtype=dtype), normal(rows, dtype=dtype)
    assert_exact_but_for_rounding(x, packed("Q4_K", rows, 352), bias, gated)


@runs_kernel
@cases("name", [gpu_only(name) for name in ("AWQ", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "IQ2_S")])
def test_unpacking_to_bfloat16_as_amd_cards_do(name, monkeypatch):
    card = replace(target(), hopper=False, capability=0)
    monkeypatch.setattr(tile_sums, "target", lambda: card)
    monkeypatch.setattr(product, "packed_tile_for", product.packed_tile_for.__wrapped__)
    assert_exact_but_for_rounding(normal(9, 2400, dtype=bfloat16), packed(name, 520, 2400))


@pytest.mark.parametrize("experts, is_long", [(255, False), (256, True)])
def test_offsets_widen_where_words_pass_32_bits(experts, is_long, monkeypatch):
    monkeypatch.setattr(tile_sums, "target", Target)
    weight = empty_packed("AWQ", experts, 8192, 8192)
    options = tile_sums.launch_options(PackedTile(16, 64, 128, 4), weight, float16)
    assert options["PLAN"].is_long == is_long


@runs_kernel
@cases("scale", [gpu_only(None), gpu_only(0.004)])
def test_inputs_are_rounded_as_torch_rounds_them(scale):
    weight, x = replace(packed("fp8", 16, 4000), input_scale=scale), normal(9, 4000, dtype=bfloat16)
    if not fp8_inputs.multiplies_in_fp8(x, weight):
        pytest.skip("the card has no fp8 units")
    rounded, scales = fp8_inputs.reference(x, scale)
    differs = ~torch.isclose(as_multiplied(x, weight), rounded.float() * scales[:, None])
    assert differs.float().mean() < 0.01  # ties, which a product and a quotient break differently


@runs_kernel
@cases(
    "name, tokens, count, hidden, width, dtype",
    [
        ("MXFP4", 1, 3, 32, 32, float32),
        ("NVFP4", 1, 3, 64, 32, float32),
        ("AWQ", 5, 3, 64, 32, float32),
        gpu_only("MXFP4", 4, 8, 2880, 2880, bfloat16),
        gpu_only("IQ2_XXS", 4, 8, 1024, 768, bfloat16),
        gpu_only("IQ3_S", 1, 8, 1024, 768, bfloat16),
        gpu_only("NVFP4", 4, 8, 1024, 768, bfloat16),
        gpu_only("AWQ", 1, 8, 1024, 768, bfloat16),
        gpu_only("MXFP4", 700, 8, 2880, 2880, bfloat16),
        gpu_only("Q4_K", 20, 16, 2048, 768, bfloat16),
        gpu_only("fp8_blocks", 100, 16, 2048, 768, bfloat16),
    ],
)
def test_experts(name, tokens, count, hidden, width, dtype):
    gate_up, down = packed(name, count, 2 * width, hidden), packed(name, count, hidden, width)
    if name == "AWQ":
        gate_up, down = with_order(gate_up, hidden), with_order(down, width)
    layer = experts.Experts(gate_up, down, Routing(2, True, 0, count))
    x, logits = normal(tokens, hidden, dtype=dtype, scale=0.7), normal(tokens, count)

    def project(inputs, weight, bias, **fusions):
        return product.reference(as_multiplied(inputs.to(dtype), weight), weight, bias, **fusions)

    def error(layer):
        expected = experts.reference(x.float(), logits, layer, None, None, project=project)
        return (actual - expected).norm() / expected.norm()

    actual = experts.mix_experts(x, logits, layer, None, None)
    if fp8_inputs.multiplies_in_fp8(x, down):  # a last bit may round an inner value the other way
        wrong = layer._replace(down=replace(down, scales=down.scales * 1.03))
        assert error(layer) < 0.02 < error(wrong)
    else:
        assert_close(actual, experts.reference(x.float(), logits, layer, None, None))


@runs_kernel
def test_embedding():
    table = packed("Q6_K", 10, 1056)
    expected = torch.cat([unpacked(table)[[0, 9]], torch.zeros(2, 1056, device=DEVICE)])
    for look_up in (embed.embed, embed.reference):
        assert_close(look_up(ints([5, 14, 4, 15]), table, float32, 5), expected)
