import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.kernels import norm
from inspan.kernels.linear import gated_prompt, product
from inspan.kernels.toolchain import Target, target
from tests.kernels.support import (
    DEVICE,
    HAS_GPU,
    assert_close,
    cases,
    gpu_only,
    normal,
    runs_kernel,
)

no_other_card = pytest.mark.skipif(HAS_GPU and not target().hopper, reason="only Hopper runs it")


@runs_kernel
@cases(
    "tokens, rows, columns, dtype, fusions",
    [
        (2, 70, 128, float16, ""),
        (16, 140, 256, float16, "bias gate"),
        (5, 70, 512, float16, "bias parts"),
        (5, 70, 100, float16, "bias gate"),
        (200, 64, 128, float16, "gate"),
        (3, 70, 128, float32, "parts"),
        gpu_only(17, 6144, 4096, bfloat16, "bias"),
        gpu_only(64, 28672, 4096, bfloat16, "gate"),
        gpu_only(100, 1000, 1024, bfloat16, "bias gate"),
        gpu_only(128, 4096, 14336, bfloat16, "parts"),
        gpu_only(448, 28672, 4096, bfloat16, "gate"),
        gpu_only(2500, 2 * 1000, 1000, float16, "gate"),
        gpu_only(9, 128256, 4096, bfloat16, ""),
    ],
)
def test_kernel_matches_reference(tokens, rows, columns, dtype, fusions):
    x = normal(tokens, columns, dtype=dtype)
    weight = normal(rows, columns, dtype=dtype, scale=columns**-0.5)
    bias = normal(rows, dtype=dtype) if "bias" in fusions else None
    gated, in_parts = "gate" in fusions, "parts" in fusions

    expected = product.reference(
        x.float(), weight.float(), bias if bias is None else bias.float(), gated
    )
    actual = product.product(x, weight, bias, gated, in_parts)
    assert (actual.ndim == 3) == (in_parts and dtype != float32)
    assert_close((actual.sum(0) if actual.ndim == 3 else actual).to(dtype), expected)


@runs_kernel
@no_other_card
@cases("tokens, outputs, function", [(300, 136, "gelu_tanh"), (130, 8, "clamped_silu")])
def test_a_prompts_gated_product_has_ragged_edges(tokens, outputs, function, monkeypatch):
    monkeypatch.setattr(gated_prompt, "_BAND", 2)
    monkeypatch.setattr(gated_prompt, "_LEAST_TOKENS", 0)
    monkeypatch.setattr(gated_prompt, "target", lambda: Target(hopper=True, processors=2))
    x, weight = normal(tokens, 72, dtype=float16), normal(2 * outputs, 72, dtype=float16, scale=0.1)
    assert gated_prompt.suits(x, weight) and not gated_prompt.suits(x, weight[:-2])
    expected = product.reference(x.float(), weight.float(), None, True, activation=function)
    assert_close(gated_prompt.gated_product(x, weight, function), expected)


@no_other_card
@runs_kernel
def test_a_prompts_gated_product_is_that_of_transformers():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    mlp = LlamaMLP(LlamaConfig(hidden_size=128, intermediate_size=200)).requires_grad_(False)
    mlp, x = mlp.to(DEVICE).half().float(), normal(150, 128, dtype=float16)
    weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).half()
    mlp.down_proj = torch.nn.Identity()
    assert_close(gated_prompt.gated_product(x, weight, "silu"), mlp(x.float()))


@runs_kernel
def test_the_norm_adds_up_parts():
    residual, parts, gain = normal(3, 100), normal(4, 3, 100), norm.Norm(normal(100), 1e-5)
    total = residual + parts.sum(0)
    normed = norm.add_norm(residual, parts, gain)
    assert_close(residual, total)
    assert_close(normed, torch.nn.functional.rms_norm(total, [100], gain.weight, gain.eps))


@runs_kernel
@cases("rows, columns", [(64, 32768), (32768, 64)])
def test_offsets_widen_where_inputs_or_outputs_pass_32_bits(rows, columns, monkeypatch):
    launch, chosen = product.launch, []
    monkeypatch.setattr(product, "launch", lambda *_, **given: chosen.append(given["LONG_OFFSETS"]))
    for tokens in (65535, 65536):
        x, weight = (torch.empty(n, columns, device="meta") for n in (tokens, rows))
        product._run(x, None, weight, None, float16, product.Tile(64, 64, 64, 2), in_parts=False)
    assert chosen == [False, True]

    wide = {"LONG_OFFSETS": True}
    monkeypatch.setattr(product, "launch", lambda *args, **given: launch(*args, **given | wide))
    x, weight = normal(3, 128, dtype=float16), normal(70, 128, dtype=float16, scale=0.1)
    assert_close(product.product(x, weight, None), x.float() @ weight.float().T)
