"""What every suite of kernels must do with an fp8 cache."""

import math

import torch

from inspan.kernels.attention.paged_cache import NO_EXTRAS, AttentionLayout, LayerCache
from inspan.kernels.attention.rope import Rope
from tests.kernels.steps import make_step
from tests.kernels.support import cases

every_format = cases("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def assert_writes_as_pytorch(suite, dtype, place):
    """Every value, every tie, the neighbours of both, and what is too large."""
    exact = every_code(dtype).float()
    marks = torch.cat([exact, (exact + exact.roll(1)) / 2, exact * 1000])
    beside = [marks.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    values = torch.cat([marks, *beside, torch.tensor([math.inf, -math.inf] * 128)]).view(-1, 256)
    keys = values.nan_to_num().clamp(-1e30, 1e30)  # turning would spread the others
    largest = torch.finfo(dtype).max

    cache = LayerCache(*torch.empty(2, len(values), 1, 1, 256, dtype=dtype, device=place), 4.0, 0.5)
    no_turn = Rope(torch.tensor([[1.0] * 128 + [0.0] * 128], device=place), None, None)
    tokens = torch.arange(len(values), dtype=torch.int32, device=place)
    qkv = torch.cat([keys, keys * 4, values / 2], dim=1).to(place)
    suite.rope_and_cache(qkv, tokens * 0, tokens, no_turn, cache)
    for stored, given in ((cache.keys, keys), (cache.values, values)):
        expected = given.clamp(-largest, largest).to(dtype).float()
        actual = stored.cpu().float().view_as(given)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def assert_reads_every_code(suite, dtype, query_dtype, place):
    """A token that sees only itself gets its own value."""
    values = every_code(dtype).view(1, 2, 1, 128)
    cache = LayerCache(torch.zeros(values.shape).to(dtype).to(place), values.to(place))
    step = make_step([(0, 0, 1)], place)
    layout = AttentionLayout(step.rows, step.slots[None], None, None)
    layout.work_lists = suite.plan_attention(step, cache, query_dtype, 0, 1)
    queries = torch.ones(1, 2, 128, dtype=query_dtype, device=place)
    out = suite.attention(queries, cache, layout, NO_EXTRAS).cpu().float().flatten()
    expected = values.float().flatten()
    is_finite = expected.isfinite()
    assert torch.equal(out[is_finite], expected[is_finite])
    # A product may turn an infinity into NaN, and bit arithmetic reads e4m3's NaN as 480.
    assert (out[~is_finite].abs().nan_to_num(480, 480) == 480).all()
