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


def test_gelu_is_the_exact_one(kernels):
    x = torch.cat([torch.linspace(-8, 8, 999), torch.tensor([-1e4, 1e4])])[:, None]
    actual = kernels.fused_product(x, torch.ones(1, 1), None, activation="gelu")
    torch.testing.assert_close(actual, torch.nn.functional.gelu(x), atol=2e-6, rtol=0)
