"""Pages that come back from host memory or a disk give what transformers computes."""

import random

import pytest

from inspan import LLM
from tests.parity import dense_families, test_hybrid, test_lora, test_nemotron_h
from tests.parity.support import DEVICE, TOLERANCES, assert_matches, layout, on_the_cpu, scored
from tests.serving import wait_until

# A GPU computes a short prefix again, and takes a reply's snapshots further apart.
PROMPT, REPLY, PAGES = (600, 410, 64) if DEVICE == "cuda" else (70, 80, 10)
TOKENS = range(3, 499)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def engine(folder, **settings):
    limits = {"max_model_len": PAGES * 16, "max_num_seqs": 2, "num_gpu_blocks_override": PAGES}
    return LLM(folder, dtype="float32", **limits, **settings)


def tally(llm):
    return llm._front.dispatcher.tallies[0]


def evict(llm, seed):
    llm.generate([random.Random(seed).choices(TOKENS, k=PAGES * 16 - 2)], scored(1))


def first_turn(llm, **options):
    """The next turn's prompt. The reply repeats itself, so that some drafts hold."""
    prompt = random.Random(0).choices(TOKENS, k=PROMPT)
    (turn,) = llm.generate([prompt], scored(REPLY, allowed_token_ids=[7, 8, 9]), **options)
    return [*prompt, *turn.outputs[0].token_ids, 5, 6]


def next_turn(llm, prompt, **options):
    loaded = tally(llm).moved_bytes["load"]
    (result,) = llm.generate([prompt], scored(8), **options)
    assert result.num_cached_tokens > PROMPT and tally(llm).moved_bytes["load"] > loaded
    return result


@pytest.mark.gpu
def test_a_reply_outlives_eviction_sleep_and_the_engine(tmp_path):
    model = test_hybrid.saved_model("dense", tmp_path)
    settings = {"kv_disk_dir": str(tmp_path / "kv"), "speculative_config": DRAFTS}
    with engine(tmp_path, enable_sleep_mode=True, **settings) as llm:
        prompt = first_turn(llm)
        assert any(kept for _, kept in tally(llm).drafts)
        evict(llm, 1)
        results = [next_turn(llm, prompt)]
        llm.sleep()
        llm.wake_up()
        results.append(next_turn(llm, prompt))
        held = tally(llm)
        wait_until(lambda: held.tier_bytes["disk"] >= held.tier_bytes["host"], "the writes")
        assert not held.moved_bytes["read"]
    with engine(tmp_path, **settings) as llm:
        results.append(next_turn(llm, prompt))
        assert tally(llm).moved_bytes["read"]
    assert_matches(model, results, TOLERANCES["float32"])


@on_the_cpu
def test_window_pages_come_back_only_to_their_adapter(tmp_path):
    model = dense_families.saved_model("gemma3_text", tmp_path)
    (_, adapter), adapted = zip(
        *test_lora.with_adapters(model, tmp_path, [{}]).items(), strict=True
    )
    with engine(tmp_path, enable_lora=True) as llm:
        prompt = first_turn(llm, lora_request=adapter)
        for seed in (1, 2):
            evict(llm, seed)
        assert llm.generate([prompt], scored(1))[0].num_cached_tokens == 0
        result = next_turn(llm, prompt, lora_request=adapter)
    assert_matches(adapted[1], [result], TOLERANCES["float32"])


@on_the_cpu
def test_each_rank_of_a_mamba_model_gets_its_own_share_back(tmp_path):
    model = test_nemotron_h.saved_model(tmp_path, "M*M-")
    with engine(tmp_path, enable_sleep_mode=True, **layout(tp=2, pp=2)) as llm:
        prompt = first_turn(llm)
        evict(llm, 1)
        llm.sleep()
        llm.wake_up()
        result = next_turn(llm, prompt)
    assert_matches(model, [result], TOLERANCES["float32"])
