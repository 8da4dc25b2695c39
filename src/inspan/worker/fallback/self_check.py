"""Comparing a chunked, batched pass through our cache with the model's own plain pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inspan.core.model.fallback import refusal
from inspan.core.protocol.pools import Pool, StepLimits
from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import Admission, Grant, StepPlan
from inspan.kernels.toolchain import ceil_div
from inspan.worker.device import Device
from inspan.worker.fallback.decoder import TransformersDecoder
from inspan.worker.fallback.hooks import SERVING, use_attention
from inspan.worker.step.runner import Runner

_STEPS = ((2, 3), (1, 7), (8, 1), (1, 1))  # each one's tokens for two sequences
_TOKENS = 12  # in a sequence
# Of a typical token's logits, as a share of their spread.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def check_against_plain_pass(
    decoder: TransformersDecoder, model: Any, device: Device, page_size: int, length: int
) -> None:
    """The second sequence takes the last positions, where a rope may change for the whole step."""
    generator = torch.Generator().manual_seed(0)
    vocab_size, shift = decoder.spec.vocab_size, max(length - _TOKENS, 0)
    # Special tokens lie at either end.
    tokens = torch.randint(vocab_size // 32, vocab_size // 4, (2, _TOKENS), generator=generator)
    near, far = tokens[:, None].to(device.torch_device)
    far_positions = torch.arange(shift, shift + _TOKENS, device=device.torch_device)[None]

    use_attention(model, "eager")
    expected = (  # with a cache, through which some models share keys between layers
        model(input_ids=near, use_cache=True).logits[0],
        model(input_ids=far, position_ids=far_positions, use_cache=True).logits[0],
    )
    use_attention(model, SERVING)
    ours = _through_the_cache(decoder, device, page_size, tokens.tolist(), shift)
    if (width := ours[0].shape[1]) != vocab_size:
        raise refusal(f"it makes {width} logits from a head of {vocab_size}")
    gap = float(torch.stack(list(map(_typical_gap, ours, expected))).max())
    if not gap <= _TOLERANCES[device.activation_dtype]:
        fix = "Use a model of a built-in family."
        if device.activation_dtype != torch.float32:
            fix = f"If the cause is rounding, --dtype float32 passes. {fix}"
        raise refusal(f"its logits through our cache differ from its own by {gap:.1%}", fix)


def _through_the_cache(
    decoder: TransformersDecoder,
    device: Device,
    page_size: int,
    tokens: list[list[int]],
    shift: int,
) -> list[Tensor]:
    each = ceil_div(_TOKENS, page_size)
    limits = StepLimits(_TOKENS, 2, _TOKENS, page_size)
    dtype = device.dtype_name if device.is_gpu else "float32"
    exact = replace(device, cache_dtype_name="auto", dtype_name=dtype)
    runner = Runner(decoder, exact, None, limits)
    pools = [Pool(keeps, 2 * each) for keeps in dict(runner.pools.page_bytes)]
    runner.pools.allocate(pools)
    admissions = [Admission(slot, own, _TOKENS, Sampling()) for slot, own in enumerate(tokens)]
    grants = [
        Grant(pool, slot, 0, list(range(slot, 2 * each, 2)))
        for pool in range(len(pools))
        for slot in (0, 1)
    ]

    starts, steps = [0, 0], []
    for counts in _STEPS:
        step = runner.lay_out(StepPlan([0, 1], starts, list(counts), admissions, grants))
        step.positions = step.positions.clone()  # the cache's layout keeps the true ones
        step.positions[counts[0] :] += shift
        steps.append(decoder.logits(decoder.run_layers(step, None, None, None)).split(list(counts)))
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]


def _typical_gap(ours: Tensor, expected: Tensor) -> Tensor:
    """The median, since rounding may send a token or two to other experts."""
    lowest = torch.finfo(expected.dtype).min  # which marks a token that the model never makes
    allowed = (expected > lowest).all(0)
    ours, expected = ours[:, allowed].float(), expected[:, allowed].float()
    return ((ours - expected).std(1) / expected.std(1)).median()
