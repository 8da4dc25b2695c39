"""The engine's decisions, from what the ranks report."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.messages import Model, Opened
from inspan.core.protocol.pools import Costs, Full, Memory, State, StepLimits, Window
from inspan.core.settings import Settings
from inspan.front.model.served_model import open_model
from inspan.scheduler.sizing import fit_pools, least_window_pages, step_limits

GIB = 1 << 30
QWEN_9B = [(Full(), 16 << 15), (State(), 50 << 20)]
GEMMA_4B = [(Full(), 16 * 5 * 4096), (Window(1024), 16 * 29 * 4096)]
SMALL = [(Full(), 16 << 16)]
SPEC = ModelSpec("llama", 100, 8, (), 1e-6, False, 4096, "bfloat16")


def rank(page_bytes, spare):
    return Costs(Memory(False, False, spare, spare, taken=0), page_bytes)


def fit(*ranks, length=131072, share=1, **changes):
    asked, notices = Settings(model="", gpu_memory_utilization=share, **changes), []
    limits = StepLimits(asked.max_model_len or length, asked.max_num_seqs, 2048, 16)
    return fit_pools(asked, limits, list(ranks), False, notices.append), notices


def taken(capacity, page_bytes):
    sizes = {pool.keeps: pool.size for pool in capacity.pools}
    return sum(sizes[keeps] * size for keeps, size in page_bytes)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sets(st.sampled_from([*QWEN_9B[1:], *GEMMA_4B]), min_size=1), st.integers(1, 60)
        ),
        min_size=1,
        max_size=3,
    )
)
def test_the_pools_fit_every_stage_and_hold_one_whole_sequence(stages):
    ranks = [rank(sorted(kinds, key=repr), gib * GIB // 4) for kinds, gib in stages]
    capacity, _ = fit(*ranks)
    assert all(taken(capacity, one.page_bytes) <= one.memory.free for one in ranks)
    assert capacity.pools[0].keeps == Full() and capacity.pages * 16 >= capacity.max_model_len
    for pool in capacity.pools[1:]:
        if isinstance(pool.keeps, Window):
            assert pool.size >= min(least_window_pages(pool.keeps, capacity), capacity.pages)
        else:
            assert pool.size >= capacity.max_num_seqs > 0


@pytest.mark.parametrize(
    ("shape", "tensor_size", "can_capture", "ample"),
    [
        ("llama-3.1-8b", 1, True, 384),
        ("llama-3.1-8b-awq", 1, True, 1536),
        ("llama-3.1-8b", 2, True, 0),
        ("llama-3.1-8b", 1, False, 0),  # as when its layers stream from the host
        ("qwen3-0.6b", 1, True, 0),
        ("glm-4.5-air-awq", 1, True, 0),
    ],
)
def test_steps_end_early_only_where_one_more_costs_little(shape, tensor_size, can_capture, ample):
    folder = str(Path(__file__).parents[2] / "benchmarks/shapes" / shape)
    asked = Settings(model=folder, load_format="dummy", skip_tokenizer_init=True)
    model = Model(folder, open_model(asked, lambda _: None).spec)
    ranks = [Opened("bfloat16", "discrete", 80 * GIB, can_capture)] * tensor_size
    asked = replace(asked, tensor_parallel_size=tensor_size)
    assert step_limits(asked, model, ranks, pytest.fail).ample_tokens == ample


@pytest.mark.parametrize("page_bytes", [SMALL, QWEN_9B, GEMMA_4B])
def test_a_size_in_bytes_is_for_all_the_pools_whatever_the_share(page_bytes):
    capacity, _ = fit(rank(page_bytes, 40 * GIB), share=0.01, kv_cache_memory_bytes=3 * GIB)
    assert 0.99 * 3 * GIB < taken(capacity, page_bytes) <= 3 * GIB
    with pytest.raises(InspanError, match="Lower --kv-cache-memory-bytes"):
        fit(rank(page_bytes, 2 * GIB), kv_cache_memory_bytes=3 * GIB)
    with pytest.raises(InspanError, match="raise --kv-cache-memory-bytes"):
        fit(rank(page_bytes, 40 * GIB), kv_cache_memory_bytes=GIB, max_model_len=131072)


def test_a_large_card_runs_every_sequence_and_keeps_as_many_snapshots():
    capacity, notices = fit(rank(QWEN_9B, 52 * GIB))
    assert (capacity.max_num_seqs, capacity.pools[1].size, notices) == (256, 512, [])


def test_a_small_card_runs_fewer_sequences_and_says_so():
    capacity, (notice,) = fit(rank(QWEN_9B, 3 * GIB), length=4096)
    assert (capacity.max_num_seqs, capacity.pools[1].size) == (23, 30)
    assert "--max-num-seqs 23" in notice


def test_a_stage_without_attention_does_not_limit_the_pages():
    capacity, _ = fit(rank(QWEN_9B[1:], GIB), rank(QWEN_9B[:1], 8 * GIB))
    assert capacity.pages == 8 * GIB // QWEN_9B[0][1]


def test_states_make_way_for_the_context_that_the_user_asked_for():
    small = rank(QWEN_9B, 3 * GIB)
    assert fit(small)[0].pages * 16 < 80_000 <= fit(small, max_model_len=80_000)[0].pages * 16


def test_gemma_has_its_whole_context_in_4_gib_where_one_pool_would_need_17():
    assert fit(rank(GEMMA_4B, 4 * GIB))[0].max_model_len == 131072


def test_an_integrated_gpu_leaves_the_host_half_and_takes_no_more_than_it_can_fill():
    strix_halo = Costs(Memory(True, True, 124 * GIB, 100 * GIB, taken=3 * GIB), SMALL)
    assert taken(fit(strix_halo, share=None)[0], SMALL) == 50 * GIB
    assert fit(strix_halo, share=None, length=4096, max_num_seqs=4)[0].pages * 16 == 4 * 4096


def limits_on(*ranks, **changes):
    return step_limits(Settings(model="", **changes), Model("", SPEC), list(ranks), print)


def test_the_slowest_rank_sets_the_steps_size_and_the_graphs():
    h100 = Opened("bfloat16", "discrete", 80 * GIB, can_capture=True)
    strix_halo = Opened("bfloat16", "integrated", 124 * GIB, can_capture=True)
    assert limits_on(h100) == StepLimits(4096, 256, 8192, 16, graph_tokens=512)
    assert limits_on(h100, strix_halo) == StepLimits(4096, 256, 1024, 16, graph_tokens=64)
    assert not limits_on(h100, Opened("bfloat16", "discrete", GIB, False)).graph_tokens
    assert not limits_on(h100, enforce_eager=True).graph_tokens
    with pytest.raises(InspanError, match="bfloat16 and float16"):
        limits_on(h100, Opened("float16", "discrete", GIB, True), tensor_parallel_size=2)
    assert not limits_on(h100, strix_halo).has_unlike_stages
    assert limits_on(h100, Opened("float16", "discrete", GIB, True)).has_unlike_stages
    mixed = limits_on(Opened("bfloat16", "cpu", GIB, False), h100)
    assert mixed.has_unlike_stages and mixed.graph_tokens == 512


def test_a_cache_too_small_for_the_named_length_stops_only_the_first_start():
    asked, said = Settings(model="", max_model_len=64, num_gpu_blocks_override=3), []
    given = asked, StepLimits(64, 1, 64, 16), [rank(SMALL, GIB)]
    with pytest.raises(InspanError, match="kv-cache-too-small"):
        fit_pools(*given, is_restart=False, notify=said.append)
    assert fit_pools(*given, is_restart=True, notify=said.append).max_model_len == 48
    assert "--max-model-len 48" in said[0]
