"""The kernel that sums or gathers through the board (see `wires.board`), inside a graph too.

Types and sizes are run-time arguments, so one compiled kernel serves every call.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import jit, launch, target, tl
from inspan.transport.wires.board import GAVE_UP_WORD, HEADER_WORDS, LENGTH_WORD, SLOT_WORDS

SUMMED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# All of them always run, so each can count the rounds for itself. They wait for each other
# through the relay, so all must fit on the card at once.
PROGRAMS = 64
# Each poll crosses the bus, so these take over two seconds: the watchdog gives its verdict first.
_POLLS_A_SECOND = 2_700_000
_BLOCK = 128


def new_state(device: torch.device) -> Tensor:
    """Each program's round, and whether any has given up."""
    return torch.zeros(PROGRAMS + 1, dtype=torch.int32, device=device)


def polls_within(stall_timeout: float) -> int:
    return int(stall_timeout * _POLLS_A_SECOND)


def exchange(
    x: Tensor, out: Tensor | None, board: Tensor, state: Tensor, rank: int, polls: int
) -> None:
    """Gathers into `out` or, without one, sums in place. `board` is [ranks, 2, SLOT_WORDS]."""
    halves = x.view(-1).view(torch.int16)
    launch(
        _exchange,
        (PROGRAMS,),
        halves,
        halves if out is None else out.view(-1).view(torch.int16),
        board,
        state,
        len(halves),
        rank,
        len(board),
        SUMMED_TYPES.index(x.dtype) if out is None else -1,
        polls,
        SLOT_WORDS,
        HEADER_WORDS,
        LENGTH_WORD,
        GAVE_UP_WORD,
        _BLOCK,
        "" if target().capability else ".cv",  # AMD's compiler needs it, and NVIDIA's refuses it
        num_warps=1,  # with more, one could read a round that another had already counted
        num_stages=1,
    )


@jit("x", "out", "board", "state", "halves", "rank", "ranks", "kind", "polls")
def _exchange(
    x: tl.tensor,
    out: tl.tensor,
    board: tl.tensor,
    state: tl.tensor,
    halves: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    kind: tl.tensor,  # an index into SUMMED_TYPES, or below zero to gather
    polls: tl.tensor,
    SLOT: tl.constexpr,
    HEADER: tl.constexpr,
    LENGTH: tl.constexpr,
    GAVE_UP: tl.constexpr,
    BLOCK: tl.constexpr,
    MODIFIER: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    number = tl.load(state + program) + 1
    polls = tl.where(tl.load(state + programs) == 0, polls, 0)
    tl.store(state + program, number)
    tag = number.to(tl.int64) << 32
    length = (halves + 1) // 2
    slots = board + (number & 1) * SLOT
    own = slots + rank * 2 * SLOT

    tl.store(own + LENGTH, tag | length, program == 0, cache_modifier=".wt")
    for start in range(program * BLOCK, length, programs * BLOCK):
        at = start + tl.arange(0, BLOCK)
        words = tag | (_load_pairs(x, at, halves).to(tl.int64) & 0xFFFFFFFF)
        tl.store(own + HEADER + at, words, at < length, cache_modifier=".wt")

    for start in range(program * BLOCK, length, programs * BLOCK):
        at = start + tl.arange(0, BLOCK)
        mine = _load_pairs(x, at, halves)
        low, high = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for other in range(ranks):  # in one order everywhere, for the same bits everywhere
            pairs = mine
            if other != rank:
                theirs = slots + other * 2 * SLOT + HEADER + at
                pairs, missing = _poll(theirs, at < length, number, MODIFIER)
                while (missing != 0) & (polls > 0):
                    pairs, missing = _poll(theirs, at < length, number, MODIFIER)
                    polls -= 1
                if missing != 0:
                    tl.store(state + programs, 1)
                    tl.store(board + rank * 2 * SLOT + GAVE_UP, other + 1, cache_modifier=".wt")
            if kind < 0:
                _store_pairs(out + other * halves, at, halves, pairs)
            else:
                low += tl.where(kind == 0, pairs.to(tl.float32, bitcast=True), _widen(pairs, kind))
                high += _widen(pairs >> 16, kind)
        if kind >= 0:
            narrow = _narrow(low, kind) | (_narrow(high, kind) << 16)
            sums = tl.where(kind == 0, low.to(tl.int32, bitcast=True), narrow)
            _store_pairs(out, at, halves, sums)


@jit()
def _poll(words: tl.tensor, mask: tl.tensor, number: tl.tensor, MODIFIER: tl.constexpr) -> tl.tuple:
    found = tl.load(words, mask, other=0, cache_modifier=MODIFIER, volatile=True)
    is_missing = mask & ((found >> 32).to(tl.int32) != number)
    return found.to(tl.int32), tl.max(is_missing.to(tl.int32))


@jit()
def _load_pairs(x: tl.tensor, at: tl.tensor, halves: tl.tensor) -> tl.tensor:
    low = tl.load(x + 2 * at, 2 * at < halves, other=0).to(tl.int32)
    high = tl.load(x + 2 * at + 1, 2 * at + 1 < halves, other=0).to(tl.int32)
    return (low & 0xFFFF) | (high << 16)


@jit()
def _store_pairs(out: tl.tensor, at: tl.tensor, halves: tl.tensor, pairs: tl.tensor) -> None:
    tl.store(out + 2 * at, pairs.to(tl.int16), 2 * at < halves)
    tl.store(out + 2 * at + 1, (pairs >> 16).to(tl.int16), 2 * at + 1 < halves)


@jit()
def _widen(bits: tl.tensor, kind: tl.tensor) -> tl.tensor:
    half = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(kind == 1, half, (bits << 16).to(tl.float32, bitcast=True))


@jit()
def _narrow(values: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """bfloat16 is rounded by hand, to nearest even, so that cards without it can compile this."""
    bits = values.to(tl.int32, bitcast=True)
    brain = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    half = values.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return tl.where(kind == 1, half, brain) & 0xFFFF
