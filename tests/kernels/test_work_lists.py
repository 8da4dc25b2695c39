"""The kernels that lay a step out, and that move the slots on after it."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.kernels.attention.decode_attention import tile_for
from inspan.kernels.attention.pieces import plan_pieces
from inspan.kernels.step import FROM_SLOT, REJECTED, SlotState, cut_rows
from inspan.kernels.suite import REFERENCE, TRITON
from tests.kernels.lookups import assert_finds_the_latest_longest_match
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, HAS_GPU, KERNEL_MARKS, cases, ints

pytestmark = KERNEL_MARKS
quick = settings(
    derandomize=True, max_examples=200 if HAS_GPU else 20, deadline=None, database=None
)
starts = st.integers(0, 300) | st.integers(0, 2**20)
every_suite = cases("suite", [REFERENCE, TRITON])


@quick
@given(st.lists(starts, max_size=300 if HAS_GPU else 6), st.integers(2, 600), st.integers(0, 2))
def test_pieces_cover_each_context_once(decoding, budget, padding):
    rows = [(99 + index, start, 1) for index, start in enumerate(decoding)]
    step = make_step([*rows, (1, 0, 5)], DEVICE, padding)
    lists = plan_pieces(step.decoding_slots, step.positions, budget)
    pieces, merges = (one.cpu().numpy() for one in lists)

    tokens, slots, firsts, ends, was_cut = pieces.T
    assert set(tokens[ends != 0]) == set(range(len(decoding)))
    assert not (
        firsts[ends > 0] % max(tile_for(size, False).keys for size in (32, 512, 1024))
    ).any()
    expected_merges = []
    for token, (slot, start, _) in enumerate(rows):
        own = np.flatnonzero((tokens == token) & (ends > 0))
        assert [*firsts[own], start + 1] == [0, *ends[own]]
        assert (firsts[own] < ends[own]).all()
        assert (slots[own] == slot).all()
        assert (was_cut[own] == (len(own) > 1)).all()
        assert (np.diff(own) == 1).all()
        if len(own) > 1:
            expected_merges.append([token, own[0], len(own)])
    assert sorted(merges[merges[:, 2] != 0].tolist()) == expected_merges


@quick
@given(st.lists(st.tuples(starts, st.just(1) | st.integers(1, 300)), max_size=5), st.integers(0, 1))
def test_parts_cover_each_token_of_a_prompt_once(starts_and_counts, padding):
    rows = [(9 + index, *row) for index, row in enumerate(starts_and_counts)]
    step = make_step([(1, 5, 1), *rows], DEVICE, padding, decoding=1)
    parts = cut_rows(step.prompts, 32, len(step.tokens)).tolist()
    covered = [
        (first + index, slot, position + index)
        for first, count, slot, position in parts
        for index in range(count)
    ]
    tokens = [(slot, start + index) for slot, start, count in rows for index in range(count)]
    assert sorted(covered) == [(n, *token) for n, token in enumerate(tokens, 1)]
    assert all(0 <= count <= 32 for _, count, _, _ in parts)


@every_suite
def test_a_step_takes_lengths_and_tokens_from_the_slots_and_keeps_the_drafts_that_hold(suite):
    next_tokens = ints([[5, 6, 7], [-1, 0, 0], [8, 9, 1], [0, 0, 0]])
    state = SlotState(ints([40, 17, 3, 0]), next_tokens, kept=ints([1, 0, 2, 2]))
    rows = [(2, FROM_SLOT, 3), (1, FROM_SLOT, 1), (0, FROM_SLOT, 3), (3, 16, 300)]
    step = make_step(rows, DEVICE, padding=1, decoding=3)
    step.positions.zero_()
    suite.prepare(step, state)
    assert step.positions.tolist() == [3, 4, 5, 17, 40, 41, 42, *range(16, 316), 0]
    assert step.tokens[:7].tolist() == [8, 9, 1, 0, 5, 6, 7]
    assert step.kept.tolist() == [2, 0, 1, 0, 0, 0]
    table = torch.arange(80, dtype=torch.int32, device=DEVICE).view(4, 20).flip(1)
    mapping = suite.map_slots(step, table, 16)
    assert mapping[[0, 3, 7, -1]].tolist() == [59 * 16 + 3, 38 * 16 + 1, 78 * 16, -1]

    step.row_draws = ints([[0, 2], [3, 0], [4, 2], [-1, 0], [7, 0], [-1, 0]])
    drawn = ints([9, 1, 4, 2, 3, 7, 7, 6])
    for _ in range(2):  # as when some rows are drawn late
        suite.commit(step, drawn, state)
        assert drawn.tolist() == [9, 1, 4, 2, 3, REJECTED, REJECTED, 6]
        assert state.lengths.tolist() == [41, 18, 6, 316]
        assert state.kept.tolist() == [0, 0, 2, 0]
        assert state.next_tokens[:, 0].tolist() == [3, 2, 4, 6]


@every_suite
def test_a_lookup_finds_the_latest_longest_match(suite):
    assert_finds_the_latest_longest_match(suite.look_up, DEVICE)
