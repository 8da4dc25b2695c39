import pytest
import torch

from inspan.kernels import norm
from inspan.kernels.attention import text_attention


def test_attention_stays_within_each_text(kernels):
    lengths = torch.tensor([1, 70, 33], dtype=torch.int32)
    firsts = lengths.cumsum(0, dtype=torch.int32) - lengths
    spans = text_attention.TextSpans(firsts, lengths, lengths.tolist())
    qkv = torch.randn(104, 3, 2, 26).unbind(1)
    torch.testing.assert_close(
        kernels.text_attention(*qkv, spans), text_attention.reference(*qkv, spans)
    )


def test_layer_norm_of_a_sum(kernels):
    (residual, delta), (gain, bias) = torch.randn(2, 11, 37) + 3, torch.randn(2, 37).bfloat16()
    own = norm.Norm(gain, 1e-12, bias=bias)
    expected = norm.reference(residual.clone(), delta, own)
    torch.testing.assert_close(kernels.add_layer_norm(residual, delta, own), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows, columns, outputs", [(1, 3, 1), (13, 64, 96), (267, 53, 101)])
def test_product_of_any_shape_gives_a_row_the_same_in_any_batch(
    kernels, dtype, rows, columns, outputs
):
    x = torch.randn(rows, columns)
    weight, bias = torch.randn(outputs, columns).to(dtype), torch.randn(outputs).to(dtype)
    expected = torch.nn.functional.linear(x, weight.float(), bias.float())
    for name, function in (None, torch.clone), ("gelu", torch.nn.functional.gelu):
        actual = kernels.encoder_product(x, weight, bias, activation=name)
        torch.testing.assert_close(actual, function(expected), atol=5e-5, rtol=0)
        assert actual[-1:].equal(kernels.encoder_product(x[-1:], weight, bias, activation=name))


def test_gelu_is_the_exact_one(kernels):
    x = torch.cat([torch.linspace(-8, 8, 999), torch.tensor([-1e4, 1e4])])[:, None]
    actual = kernels.fused_product(x, torch.ones(1, 1), None, activation="gelu")
    torch.testing.assert_close(actual, torch.nn.functional.gelu(x), atol=2e-6, rtol=0)
