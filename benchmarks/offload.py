"""Time models whose experts lie in host memory, beside the same with everything on the card.

python benchmarks/offload.py {gpt-oss-120b,qwen3-30b-a3b-awq} [--engine vllm] [NAME=VALUE ...]

It needs a card of 80 GB, and for gpt-oss 64 GB of free host memory. Each line is JSON.
"""

import argparse
import importlib
import json
import os
import random
import time
from pathlib import Path
from typing import Any

from offline import VLLM_ENVIRONMENT, parse_setting

HERE = Path(__file__).parent
AS_24_GB = {"gpu_memory_utilization": 0.27}  # the usual 0.9 of 24 GiB
# What makes each engine offload, and the skews of the routing, of which 0 is even.
CASES: dict[str, tuple[dict[str, dict[str, Any]], list[float]]] = {
    "gpt-oss-120b": ({"inspan": AS_24_GB, "vllm": AS_24_GB | {"cpu_offload_gb": 46}}, [0, 1, 1.5]),
    "qwen3-30b-a3b-awq": (
        {engine: AS_24_GB | {"cpu_offload_gb": 7.3} for engine in ("inspan", "vllm")},
        [0, 1, 1.3, 1.4, 1.5, 6],
    ),
}
COMMON = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 16384}
SETTLING_TOKENS, TIMED_TOKENS, PROMPT_TOKENS = 64, 128, 8192


def seconds(api: Any, llm: Any, skew: float, prompt: int, output: int) -> float:
    tokens = [round(skew * 100), *random.choices(range(30_000), k=prompt - 1)]
    params = api.SamplingParams(max_tokens=output, ignore_eos=True, temperature=0)
    start = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": tokens}], params, use_tqdm=False)
    if len(result.outputs[0].token_ids) != output:
        raise RuntimeError("The engine did not make the number of tokens that was asked for.")
    return time.perf_counter() - start


def show(**figures: object) -> None:
    rounded = {name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}
    print(json.dumps(rounded), flush=True)


def bus_bytes_per_second() -> float:
    """By the copy engine, which is a tenth faster than the kernel that loads experts."""
    import torch

    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(source, device="cuda"), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return len(source) / min(times)


def time_inspan(model: str, settings: dict[str, Any], skews: list[float]) -> None:
    paths = [str(HERE / "forced_routing"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    api = importlib.import_module("inspan")
    common = COMMON | {"speculation": False}
    with api.LLM(model, **common, max_num_seqs=1) as llm:
        seconds(api, llm, 0, 1, 16)
        resident = seconds(api, llm, 0, 1, TIMED_TOKENS) / TIMED_TOKENS
        prompt = min(seconds(api, llm, 0, PROMPT_TOKENS, 1) for _ in range(2))
        show(resident_tokens_per_s=1 / resident, prompt_tokens_per_s=PROMPT_TOKENS / prompt)

    start = time.perf_counter()
    with api.LLM(model, **common | settings) as llm:
        tally = llm._front.dispatcher.tallies[0]
        facts = llm._front.replicas[0].ready.workers[0].offloaded
        cached, bus = facts.cached_experts / facts.experts, bus_bytes_per_second()
        show(ready_s=time.perf_counter() - start, cached_share=cached, bus_gb_per_s=bus / 1e9)

        def measured(skew: float, prompt: int, output: int) -> tuple[float, float, int]:
            hits, misses = tally.expert_hits, tally.expert_misses
            taken = seconds(api, llm, skew, prompt, output)
            hits, misses = tally.expert_hits - hits, tally.expert_misses - misses
            return taken, hits / (hits + misses), misses * facts.expert_bytes

        for skew in skews:
            seconds(api, llm, skew, 1, SETTLING_TOKENS)
            taken, hit_rate, missed = measured(skew, 1, TIMED_TOKENS)
            show(
                skew=skew,
                hit_rate=hit_rate,
                tokens_per_s=TIMED_TOKENS / taken,
                share_of_limit=(missed / bus + resident * TIMED_TOKENS) / taken,
                share_of_resident=resident * TIMED_TOKENS / taken,
            )
        for skew in skews[:2]:
            taken, hit_rate, missed = min(measured(skew, PROMPT_TOKENS, 1) for _ in range(2))
            show(
                skew=skew,
                hit_rate=hit_rate,
                prompt_tokens_per_s=PROMPT_TOKENS / taken,
                share_of_bus=missed / bus / taken,
            )


def time_vllm(model: str, settings: dict[str, Any]) -> None:
    """It has no cache of experts, so the routing is left to the random weights."""
    os.environ.update(VLLM_ENVIRONMENT)
    api = importlib.import_module("vllm")
    # Left alone it would move attention's weights too, which every token reads.
    own = {"max_num_seqs": 8, "cpu_offload_params": {"experts"}}
    llm = api.LLM(model, **COMMON | own | settings)
    seconds(api, llm, 0, 1, 4)
    show(tokens_per_s=SETTLING_TOKENS / seconds(api, llm, 0, 1, SETTLING_TOKENS))
    prompt = min(seconds(api, llm, 0, PROMPT_TOKENS, 1) for _ in range(2))
    show(prompt_tokens_per_s=PROMPT_TOKENS / prompt)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=CASES)
    parser.add_argument("settings", nargs="*", type=parse_setting, help="NAME=VALUE, passed to LLM")
    parser.add_argument("--engine", choices=["inspan", "vllm"], default="inspan")
    given = parser.parse_args()
    folder, (by_engine, skews) = str(HERE / "shapes" / given.shape), CASES[given.shape]
    chosen = by_engine[given.engine] | dict(given.settings)
    if given.engine == "vllm":
        time_vllm(folder, chosen)
    else:
        time_inspan(folder, chosen, skews)
