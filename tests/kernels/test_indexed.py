"""The indexer's kernels against their references, and those against a sort."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32

from inspan.core.model.spec import IndexerSpec
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.indexed import select, store
from inspan.kernels.indexed.layout import IndexedLayout, tokens_apart
from inspan.kernels.norm import Norm
from inspan.kernels.suite import REFERENCE
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, assert_close, cases, gpu_only, ints, normal, runs_kernel

PAGE, SLOTS = 16, 4


def layout_of(rows, spec):
    step = make_step(rows, DEVICE, padding=1, decoding=2)
    pages = max(start + count for _, start, count in rows) // PAGE + 1
    table = ints(torch.randperm(SLOTS * pages)).view(SLOTS, pages)
    own = AttentionLayout(step.rows, table, REFERENCE.map_slots(step, table, PAGE), step.positions)
    return IndexedLayout.of(own, step, tokens_apart(step, spec), None)


@runs_kernel
@pytest.mark.parametrize("group, interleaved", [(1, True), (3, False)])
def test_storing(group, interleaved):
    """Groups end on a row's first token, on its second, and well inside it."""
    layout = layout_of([(2, 17, 1), (0, 31, 3), (1, 0, 4)], IndexerSpec(9, 24, 6, group))
    tokens, places = len(layout.slots), layout.page_table.numel()
    both = normal(tokens, 10 * 24 + 5)
    queries, keys = both[:, : 9 * 24].view(tokens, 9, 24), both[:, 9 * 24 : -5]
    rope = store.IndexRope(normal(50, 12), interleaved, Norm(normal(24), 1e-2, bias=normal(24)))
    ours = store.IndexCache(normal(places, PAGE, 24))
    if group > 1:
        norms = (Norm(normal(24), 1e-2, plus_one=True) for _ in range(2))
        rope = store.IndexRope(rope.table, False, *norms, ints([0, 1, 2, 0, 1, 0]), group)
        layout.rope_positions = ints(torch.randint(50, (tokens, 3)))
        ours = ours._replace(positions=ints(torch.randint(50, (places, PAGE, 3))))
    theirs = store.IndexCache(*(one.clone() for one in ours if one is not None))
    assert_close(
        store.store_index(queries, keys, layout, rope, ours),
        store.reference(queries, keys, layout, rope, theirs),
    )
    torch.testing.assert_close(ours, theirs)


@runs_kernel
@cases(
    "spec, longest, weighted, dtype",
    [
        (IndexerSpec(3, 24, 24, 3), 130, False, float32),
        (IndexerSpec(6, 16, 20), 4200, True, float16),
        gpu_only(IndexerSpec(64, 128, 2048), 40000, True, bfloat16),
        gpu_only(IndexerSpec(4, 128, 2048, 4), 40000, False, bfloat16),
    ],
)
def test_selecting(spec, longest, weighted, dtype, monkeypatch):
    """Small whole numbers, so that scores are exact and many are equal."""
    monkeypatch.setattr(select, "_MOST_SCORES", 1)
    if longest > 1000 and DEVICE.type == "cpu":  # the interpreter pays for each tile
        monkeypatch.setattr(select, "tile_for", lambda *_: select.Tile(32, 2048, 128, 1))
    rows = [(2, longest, 1), (0, 70, 3), (1, 0, 2), (3, spec.budget - 4, 12)]
    layout = layout_of(rows, spec)
    tokens, table = len(layout.slots), layout.page_table
    queries = normal(tokens, spec.heads, spec.size).round().to(dtype)
    weights = normal(tokens, 2 * spec.heads).round().to(dtype)[:, spec.heads :]
    weights = weights if weighted else None
    keys = torch.full((table.numel(), PAGE, spec.size), math.nan, dtype=dtype, device=DEVICE)
    expected = []
    for slot, start, count in rows:
        positions = torch.arange(start + count, device=DEVICE)
        places = table[slot, positions // PAGE] * PAGE + positions % PAGE
        pooled = normal((start + count) // spec.group, spec.size).round()
        keys.flatten(0, 1)[places[spec.group - 1 :: spec.group]] = pooled.to(dtype)
        for length in range(start + 1, start + count + 1):
            token, groups = len(expected), length // spec.group
            scores = (queries[token].float() @ pooled[:groups].T).relu()
            scores = (scores * weights[token, :, None] if weighted else scores).sum(0).tolist()
            best = sorted(sorted(range(groups), key=lambda one: -scores[one])[: spec.groups])
            read = [one * spec.group + member for one in best for member in range(spec.group)]
            expected.append(places[[*read, *range(groups * spec.group, length)]].tolist())
    counts = (layout.selected_rows[: len(expected), 3] + 1).tolist()
    for choose in (select.reference, select.select_keys):
        out = choose(queries, weights, keys, layout, spec).tolist()
        assert [row[:count] for row, count in zip(out, counts, strict=False)] == expected
