from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from inspan.engine.cluster.nodes import pack, spread


@pytest.mark.parametrize(
    ("choose", "free", "tensor_size", "stages", "expected"),
    [
        (pack, [1, 1], 2, 1, [0, 1]),
        (pack, [8, 2, 4], 2, 1, [1, 1]),
        (pack, [3, 3], 2, 2, [0, 0, 1, 1]),
        (pack, [1, 4, 2], 2, 3, [1, 1, 1, 1, 2, 2]),
        (spread, [16, 16], 2, 1, [0, 1]),
        (spread, [16, 16], 4, 1, [0, 0, 1, 1]),
        (spread, [16, 16], 1, 4, [0, 0, 1, 1]),
        (spread, [16, 16], 2, 2, [0, 0, 1, 1]),
        (spread, [0, 4, 1], 3, 1, [1, 1, 2]),
    ],
)
def test_layouts(choose, free, tensor_size, stages, expected):
    assert choose(free, tensor_size, stages) == expected


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([pack, spread]),
    st.lists(st.integers(0, 8), min_size=1, max_size=6),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_ranks_fit_and_groups_stay_whole_where_they_can(choose, free, tensor_size, stages):
    assume(tensor_size * stages <= sum(free))
    ranks = choose(free, tensor_size, stages)
    assert len(ranks) == tensor_size * stages
    assert all(count <= free[node] for node, count in Counter(ranks).items())
    if choose is pack or stages > 1:
        groups = [set(ranks[at : at + tensor_size]) for at in range(0, len(ranks), tensor_size)]
        whole = sum(len(group) == 1 for group in groups)
        assert whole == min(stages, sum(room // tensor_size for room in free))
