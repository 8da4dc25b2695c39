"""The host's plans for the attention kernels."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.kernels.decode_attention import plan_pieces, tile_for
from inspan.kernels.paged_cache import Rows
from inspan.kernels.prefill_attention import plan_tiles

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
starts = st.integers(0, 300) | st.integers(0, 2**20)


def rows_of(starts_and_counts):
    columns = np.array(starts_and_counts, np.int32).reshape(-1, 2).T
    return Rows(np.arange(columns.shape[1], 0, -1, dtype=np.int32), *columns)


@quick
@given(st.lists(starts, max_size=40), st.integers(2, 600), st.integers(0, 8), st.booleans())
def test_pieces_cover_each_context_once(decoding, budget, padding, prefills):
    rows = rows_of([(start, 1) for start in decoding] + [(0, 5), (9, 1)] * prefills)
    pieces, merges = plan_pieces(rows, budget, len(decoding) + padding)

    empty_pieces, empty_merges = plan_pieces(rows_of([]), budget, len(decoding) + padding)
    assert (pieces.shape, merges.shape) == (empty_pieces.shape, empty_merges.shape)
    tokens, slots, firsts, ends, was_cut = pieces.T
    assert set(tokens[ends > 0]) == set(range(len(decoding)))
    assert not (firsts % max(tile_for(size, False).keys for size in (32, 512, 1024))).any()
    expected_merges = []
    for token, start in enumerate(decoding):
        own = np.flatnonzero((tokens == token) & (ends > 0))
        assert [*firsts[own], start + 1] == [0, *ends[own]]
        assert (firsts[own] < ends[own]).all()
        assert (slots[own] == rows.slots[token]).all()
        assert (was_cut[own] == (len(own) > 1)).all()
        assert (np.diff(own) == 1).all()
        if len(own) > 1:
            expected_merges.append([token, own[0], len(own)])
    assert sorted(merges[merges[:, 2] > 0].tolist()) == expected_merges


@quick
@given(st.lists(st.tuples(starts, st.just(1) | st.integers(1, 300)), max_size=8))
def test_tiles_cover_each_token_that_is_not_decoding_once(starts_and_counts):
    rows = rows_of(starts_and_counts)
    tiles = plan_tiles(rows, size=32).tolist()
    covered = [
        (first + index, slot, position + index)
        for first, count, slot, position in tiles
        for index in range(count)
    ]
    tokens = [
        (slot, start + index)
        for slot, start, count in zip(*rows, strict=True)
        for index in range(count)
    ]
    assert sorted(covered) == [(n, *token) for n, token in enumerate(tokens)][rows.decoding :]
    assert all(0 < count <= 32 for _, count, _, _ in tiles)
