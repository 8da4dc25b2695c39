"""Picking a token from each row of logits: temperature, then min-p, top-k and top-p.

The pick is the highest logit + temperature × Gumbel noise among the tokens that pass the filters.
The kernel never sorts. It takes the best of all tokens, and while that one fails the filters, the
best of those with a higher logit: the same answer, mostly at the first try.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.step import NAN_TOKEN
from inspan.kernels import gumbel
from inspan.kernels.gumbel import gumbel_noise
from inspan.kernels.toolchain import ceil_div, jit, launch, padded, target, tl

_SUMMARY_BLOCK = 2048
_SCAN_BLOCK = 8192


class Draws(NamedTuple):
    """One entry for each row of logits."""

    slots: Tensor
    keys: Tensor  # [rows, 2], from gumbel.noise_keys
    top_k: Tensor  # 0 for no limit
    shaping: Tensor  # [rows, 3]: temperature (0 for greedy), top-p, min-p


def reference(logits: Tensor, draws: Draws, last_tokens: Tensor) -> Tensor:
    """Return the tokens, and leave each in `last_tokens[slot]` for the next step."""
    tops, tokens = logits.max(dim=1)
    sound = tops.isfinite()
    for row, (top_k, (temperature, top_p, min_p), is_sound) in enumerate(
        zip(draws.top_k.tolist(), draws.shaping.tolist(), sound.tolist(), strict=True)
    ):
        if temperature > 0 and is_sound:
            kept = _filtered(logits[row], temperature, top_k, top_p, min_p)
            noise = gumbel.reference(draws.keys[row], kept)
            tokens[row] = kept[(logits[row, kept] + temperature * noise).argmax()]
    tokens = torch.where(sound, tokens, NAN_TOKEN).int()
    last_tokens[draws.slots] = tokens
    return tokens


def _filtered(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The ids that pass. Equal logits pass or fail together."""
    top = float(logits.max())
    floor = top + temperature * math.log(min_p) if min_p else -math.inf
    if top_k:
        floor = max(floor, float(logits.topk(top_k).values[-1]))
    if top_p < 1:
        total = ((logits[logits >= floor] - top) / temperature).exp().sum()
        # Tokens this unlikely are outside the nucleus even all together, so need no sorting.
        negligible = top + temperature * math.log((1 - top_p) / len(logits))
        ranked = logits[logits >= max(floor, negligible)].sort(descending=True).values
        reached = ((ranked - top) / temperature).exp().cumsum(0)
        floor = float(ranked[int((reached[:-1] < top_p * total).sum())])
    return (logits >= floor).nonzero().flatten()


def sample(logits: Tensor, draws: Draws, last_tokens: Tensor) -> Tensor:
    rows, vocab = logits.shape
    blocks = ceil_div(vocab, _SUMMARY_BLOCK)
    summaries = logits.new_empty(rows, blocks, 4)
    tokens = last_tokens.new_empty(rows)
    launch(
        _summarise,
        (rows, blocks),
        *(logits, draws.keys, draws.shaping, summaries, vocab, _SUMMARY_BLOCK),
    )
    launch(
        _pick,
        (rows,),
        *(logits, summaries, *draws, tokens, last_tokens),
        VOCAB=vocab,
        BLOCKS=blocks,
        PADDED_BLOCKS=padded(blocks),
        SCAN=min(_SCAN_BLOCK, padded(vocab)),
        FAILED=NAN_TOKEN,
        num_warps=target().warps(1024),
    )
    return tokens


@jit()
def _summarise(
    logits: tl.tensor,
    keys: tl.tensor,
    shaping: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one block of a row: its top logit, its mass, its best score and whose that is."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, other=float("-inf"))
    values = tl.where(values == values, values, float("inf"))  # a max would drop a NaN
    temperature = tl.load(shaping + row * 3)
    top = tl.max(values)
    scores = values
    mass = 0.0
    if temperature > 0:
        scores += temperature * gumbel_noise(keys + row * 2, tokens)
        mass = tl.sum(tl.where(values > float("-inf"), tl.exp((values - top) / temperature), 0.0))
    best, index = tl.max(scores, 0, return_indices=True)
    summary = summaries + (row * tl.num_programs(1) + block) * 4
    tl.store(summary, top)
    tl.store(summary + 1, mass)
    tl.store(summary + 2, best)
    tl.store(summary + 3, (block * BLOCK + index).to(tl.float32))


@jit()
def _pick(
    logits: tl.tensor,
    summaries: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    top_ks: tl.tensor,
    shaping: tl.tensor,
    out: tl.tensor,
    last_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    SCAN: tl.constexpr,
    FAILED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    blocks = tl.arange(0, PADDED_BLOCKS)
    summary = summaries + row * BLOCKS * 4
    tops = tl.load(summary + blocks * 4, blocks < BLOCKS, other=float("-inf"))
    masses = tl.load(summary + blocks * 4 + 1, blocks < BLOCKS, other=0.0)
    bests = tl.load(summary + blocks * 4 + 2, blocks < BLOCKS, other=float("-inf"))
    token = tl.load(summary + tl.argmax(bests, 0) * 4 + 3).to(tl.int32)
    top = tl.max(tops)
    temperature = tl.load(shaping + row * 3)

    if tl.abs(top) == float("inf"):
        token = tl.full((), FAILED, tl.int32)
    elif temperature > 0:
        top_k = tl.load(top_ks + row)
        top_p = tl.load(shaping + row * 3 + 1)
        min_p = tl.load(shaping + row * 3 + 2)
        floor = float("-inf")
        if min_p > 0:
            floor = tl.minimum(top + temperature * tl.log(min_p), top)
        if top_k > 0:
            floor = tl.maximum(floor, _kth_largest(logits, top, top_k, VOCAB, SCAN))
        total = tl.sum(masses * tl.exp((tops - top) / temperature))
        if (top_p < 1) & (floor > float("-inf")):
            total = _mass(logits, float("-inf"), floor, top, temperature, VOCAB, SCAN)

        searching = tl.full((), 1, tl.int1)
        while searching:
            value = tl.load(logits + token)
            searching = value < floor
            if (value >= floor) & (value < top) & (top_p < 1):
                ahead = _mass(logits, value, floor, top, temperature, VOCAB, SCAN)
                searching = ahead >= top_p * total
            if searching:
                token = _best(logits, value, floor, keys + row * 2, temperature, VOCAB, SCAN)

    tl.store(out + row, token)
    tl.store(last_tokens + tl.load(slots + row), token)


@jit()
def _mass(
    logits: tl.tensor,
    above: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    """The weight, relative to the top token's, of all logits > `above` and ≥ `floor`."""
    masses = tl.zeros((SCAN,), tl.float32)
    sharpness = 1 / temperature
    for start in tl.range(0, VOCAB, SCAN, loop_unroll_factor=2):
        tokens = start + tl.arange(0, SCAN)
        values = tl.load(logits + tokens, tokens < VOCAB, other=float("-inf"))
        counted = (values > above) & (values >= floor)
        masses += tl.where(counted, tl.exp((values - top) * sharpness), 0.0)
    return tl.sum(masses)


@jit()
def _best(
    logits: tl.tensor,
    above: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    """The token with the best noisy score among logits > `above` and ≥ `floor`."""
    bests = tl.full((SCAN,), float("-inf"), tl.float32)
    owners = tl.zeros((SCAN,), tl.int32)
    for start in range(0, VOCAB, SCAN):
        tokens = start + tl.arange(0, SCAN)
        values = tl.load(logits + tokens, tokens < VOCAB, other=float("-inf"))
        scores = values + temperature * gumbel_noise(key, tokens)
        better = (values > above) & (values >= floor) & (scores > bests)
        bests = tl.where(better, scores, bests)
        owners = tl.where(better, tokens, owners)
    return tl.min(tl.where(bests == tl.max(bests), owners, VOCAB))


@jit()
def _kth_largest(
    logits: tl.tensor, top: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, SCAN: tl.constexpr
) -> tl.tensor:
    """Bisect, moving each bound to an actual logit, so every pass rules out at least one."""
    low = float("-inf")
    high = top
    while low < high:
        pivot = tl.where(low > float("-inf"), 0.5 * low + 0.5 * high, high - 8.0)
        pivot = tl.where(pivot > low, pivot, high)
        counts = tl.zeros((SCAN,), tl.int32)
        least_above = tl.full((SCAN,), float("inf"), tl.float32)
        most_below = tl.full((SCAN,), float("-inf"), tl.float32)
        for start in tl.range(0, VOCAB, SCAN, loop_unroll_factor=2):
            tokens = start + tl.arange(0, SCAN)
            values = tl.load(logits + tokens, tokens < VOCAB, other=float("-inf"))
            reaches = values >= pivot
            counts += reaches.to(tl.int32)
            least_above = tl.minimum(least_above, tl.where(reaches, values, float("inf")))
            most_below = tl.maximum(most_below, tl.where(reaches, float("-inf"), values))
        count = tl.sum(counts)
        if count < k:
            high = tl.max(most_below)
        else:
            low = tl.min(least_above)
            high = tl.where(count == k, low, high)
    return low
