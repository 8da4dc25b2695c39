"""Picking a token from each row of logits: temperature, then min-p, top-k and top-p.

The pick is the highest logit + temperature × Gumbel noise among the tokens that pass the filters.
The kernel never sorts. It takes the best of all tokens, and while that one fails the filters, the
best of those with a higher logit: the same answer, mostly at the first try.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import NAN_TOKEN
from inspan.kernels.sampling import gumbel
from inspan.kernels.sampling.gumbel import gumbel_noise, noise_key
from inspan.kernels.toolchain import ceil_div, jit, launch, padded, target, tl

SETTING_WORDS = 6
_SUMMARY_BLOCK = 2048
_SCAN_BLOCK = 8192


class Draws(NamedTuple):
    slots: Tensor  # for each row of logits; -1 for one that is passed over
    positions: Tensor  # of the token that made the row
    settings: Tensor  # [slots, SETTING_WORDS]


class Picks(NamedTuple):
    tokens: Tensor
    scores: Tensor  # by which the picks from parts of a vocabulary compare, without filters


def setting_words(sampling: Sampling, vocab_size: int) -> NDArray[np.int32]:
    """The seed, top-k (0 for no limit), and as floats temperature (0 for greedy), top-p, min-p."""
    top_k = np.array([sampling.top_k if sampling.top_k < vocab_size else 0], np.int32)
    shaping = np.array([sampling.temperature, sampling.top_p, sampling.min_p], np.float32)
    return np.concatenate([gumbel.seed_words(sampling.seed), top_k, shaping.view(np.int32)])


def reference(logits: Tensor, draws: Draws, first: int = 0) -> Picks:
    """The logits are those of the tokens from `first` on."""
    logits = logits.float()
    scores, tokens = logits.max(dim=1)
    sound = scores.isfinite()
    settings = draws.settings[draws.slots]
    shapings = settings[:, 3:].contiguous().view(torch.float32).tolist()
    for row in (sound & (draws.slots >= 0)).nonzero().flatten().tolist():
        temperature, top_p, min_p = shapings[row]
        if temperature > 0:
            kept = _filtered(logits[row], temperature, int(settings[row, 2]), top_p, min_p)
            key = gumbel.key_reference(settings[row, :2], int(draws.positions[row]) + 1)
            noisy = logits[row, kept] + temperature * gumbel.reference(key, kept + first)
            scores[row], tokens[row] = noisy.max(), kept[noisy.argmax()]
    scores.nan_to_num_(math.inf, math.inf, -math.inf)
    return Picks(torch.where(sound, tokens + first, NAN_TOKEN).int(), scores)


def _filtered(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The ids that pass. Equal logits pass or fail together."""
    top = float(logits.max())
    floor = top + temperature * math.log(min_p) if min_p else -math.inf
    if 0 < top_k < len(logits):  # which may be one rank's part
        floor = max(floor, float(logits.topk(top_k).values[-1]))
    if top_p < 1:
        total = ((logits[logits >= floor] - top) / temperature).exp().sum()
        # Tokens this unlikely are outside the nucleus even all together, so need no sorting.
        negligible = top + temperature * math.log((1 - top_p) / len(logits))
        ranked = logits[logits >= max(floor, negligible)].sort(descending=True).values
        reached = ((ranked - top) / temperature).exp().cumsum(0)
        floor = float(ranked[int((reached[:-1] < top_p * total).sum())])
    return (logits >= floor).nonzero().flatten()


def sample(logits: Tensor, draws: Draws, first: int = 0) -> Picks:
    rows, vocab = logits.shape
    blocks = ceil_div(vocab, _SUMMARY_BLOCK)
    summaries = logits.new_empty(rows, blocks, 4, dtype=torch.float32)
    picks = Picks(draws.slots.new_empty(rows), summaries.new_empty(rows))
    launch(_summarise, (rows, blocks), logits, *draws, summaries, first, vocab, _SUMMARY_BLOCK)
    launch(
        _pick,
        (rows,),
        *(logits, *draws, summaries, *picks, first),
        VOCAB=vocab,
        BLOCKS=blocks,
        PADDED_BLOCKS=padded(blocks),
        SCAN=min(_SCAN_BLOCK, padded(vocab)),
        FAILED=NAN_TOKEN,
        num_warps=target().warps(1024),
    )
    return picks


@jit()
def _logits_at(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)


@jit()
def _as_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@jit("first")
def _summarise(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    first: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one block of a row: its top logit, its mass, its best score and whose that is."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = _logits_at(logits + row * VOCAB, tokens, VOCAB)
    values = tl.where(values == values, values, float("inf"))  # a max would drop a NaN
    temperature = _as_float(settings + slot * 6 + 3)
    top = tl.max(values)
    scores = values
    mass = 0.0
    if temperature > 0:
        key = noise_key(settings + slot * 6, tl.load(positions + row) + 1)
        scores += temperature * gumbel_noise(key, first + tokens)
        mass = tl.sum(tl.where(values > float("-inf"), tl.exp((values - top) / temperature), 0.0))
    best, index = tl.max(scores, 0, return_indices=True)
    summary = summaries + (row * tl.num_programs(1) + block) * 4
    tl.store(summary, top)
    tl.store(summary + 1, mass)
    tl.store(summary + 2, best)
    tl.store(summary + 3, (block * BLOCK + index).to(tl.float32))


@jit("first")
def _pick(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    scores: tl.tensor,
    first: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    SCAN: tl.constexpr,
    FAILED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    logits += row * VOCAB
    settings += slot * 6
    blocks = tl.arange(0, PADDED_BLOCKS)
    summary = summaries + row * BLOCKS * 4
    tops = tl.load(summary + blocks * 4, blocks < BLOCKS, other=float("-inf"))
    masses = tl.load(summary + blocks * 4 + 1, blocks < BLOCKS, other=0.0)
    bests = tl.load(summary + blocks * 4 + 2, blocks < BLOCKS, other=float("-inf"))
    token = tl.load(summary + tl.argmax(bests, 0) * 4 + 3).to(tl.int32)
    top = tl.max(tops)
    temperature = _as_float(settings + 3)

    if tl.abs(top) == float("inf"):
        token = FAILED - first
    elif temperature > 0:
        key = noise_key(settings, tl.load(positions + row) + 1)
        top_k, top_p, min_p = (
            tl.load(settings + 2),
            _as_float(settings + 4),
            _as_float(settings + 5),
        )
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
            value = tl.load(logits + token).to(tl.float32)
            searching = value < floor
            if (value >= floor) & (value < top) & (top_p < 1):
                ahead = _mass(logits, value, floor, top, temperature, VOCAB, SCAN)
                searching = ahead >= top_p * total
            if searching:
                token = _best(logits, value, floor, key, first, temperature, VOCAB, SCAN)

    tl.store(out + row, first + token)
    tl.store(scores + row, tl.max(bests))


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
        values = _logits_at(logits, tokens, VOCAB)
        counted = (values > above) & (values >= floor)
        masses += tl.where(counted, tl.exp((values - top) * sharpness), 0.0)
    return tl.sum(masses)


@jit()
def _best(
    logits: tl.tensor,
    above: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    """The token with the best noisy score among logits > `above` and ≥ `floor`."""
    bests = tl.full((SCAN,), float("-inf"), tl.float32)
    owners = tl.zeros((SCAN,), tl.int32)
    for start in range(0, VOCAB, SCAN):
        tokens = start + tl.arange(0, SCAN)
        values = _logits_at(logits, tokens, VOCAB)
        scores = values + temperature * gumbel_noise(key, first + tokens)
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
            values = _logits_at(logits, tokens, VOCAB)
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
