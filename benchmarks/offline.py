"""Time some workloads on one engine's `LLM`, with random weights, and print one JSON line.

python benchmarks/offline.py benchmarks/shapes/llama-3.1-8b [--engine vllm] [NAME=VALUE ...]
"""

import argparse
import importlib
import json
import os
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple


class Workload(NamedTuple):
    requests: list[tuple[int, int]]  # prompt and output tokens; all arrive at once
    repeats: int
    sampling: dict[str, float] | None = None  # greedy if None
    lora_request: Any = None


WORKLOADS = {
    "single": Workload([(128, 256)], 3),
    "batch64": Workload([(512, 256)] * 64, 3),
    "mixed256": Workload([(100 + i * 373 % 925, 100 + i * 619 % 925) for i in range(256)], 1),
    "streams8": Workload([(128, 256)] * 8, 3),
    "prompt64": Workload([(64, 1)], 15),
    "prompt512": Workload([(512, 1)], 9),
    "prefill8k": Workload([(8192, 1)], 5),
    "single_sampled": Workload([(128, 256)], 3, {"temperature": 1.0}),
}
# Keeps vLLM off the network, and from compiling a sampler that these workloads do not need.
VLLM_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Subject:
    def __init__(self, engine: str, model: str, settings: dict[str, Any]) -> None:
        self._api = importlib.import_module(engine)
        self._random = random.Random(0)
        defaults = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 16384}
        if engine == "inspan":  # random weights loop, so lookups would flatter it
            defaults["speculation"] = "speculative_config" in settings
        self._llm = self._api.LLM(model, **defaults | settings)

    def seconds(self, workload: Workload) -> float:
        """The median run. Every prompt is new, so none comes from the prefix cache."""
        return statistics.median(self._run(workload) for _ in range(workload.repeats))

    def decoding_rate(self, context: int, tokens: int = 256) -> float:
        """One stream's tokens a second after a prompt, whose own time is taken away."""
        prompt = [{"prompt_token_ids": self._random.choices(range(30_000), k=context)}]

        def seconds(outputs: int) -> float:
            params = self._api.SamplingParams(max_tokens=outputs, ignore_eos=True, temperature=0)
            start = time.perf_counter()
            self._llm.generate(prompt, params, use_tqdm=False)
            return time.perf_counter() - start

        seconds(1)  # from here on the prefix cache has it
        return tokens / statistics.median(seconds(1 + tokens) - seconds(1) for _ in range(3))

    def _run(self, workload: Workload) -> float:
        prompt_lengths, output_lengths = zip(*workload.requests, strict=True)
        sampling = workload.sampling or {"temperature": 0}
        prompts = [
            {"prompt_token_ids": self._random.choices(range(30_000), k=length)}
            for length in prompt_lengths
        ]
        params = [
            self._api.SamplingParams(max_tokens=length, ignore_eos=True, **sampling)
            for length in output_lengths
        ]
        start = time.perf_counter()
        results = self._llm.generate(
            prompts, params, use_tqdm=False, lora_request=workload.lora_request
        )
        elapsed = time.perf_counter() - start
        if tuple(len(result.outputs[0].token_ids) for result in results) != output_lengths:
            raise RuntimeError("The engine did not make the number of tokens that was asked for.")
        return elapsed


def figure(name: str, seconds: float) -> dict[str, float]:
    outputs = sum(output for _, output in WORKLOADS[name].requests)
    if outputs == 1:
        return {f"{name}_ms": seconds * 1000}
    return {f"{name}_tokens_per_s": outputs / seconds}


def measure(
    engine: str,
    model: str,
    names: list[str],
    settings: dict[str, Any],
    contexts: Sequence[int] = (),
) -> dict[str, float]:
    if engine == "vllm":
        os.environ.update(VLLM_ENVIRONMENT)
    before_import = time.perf_counter()
    subject = Subject(engine, model, settings)
    subject.seconds(Workload([(16, 1)], 1))
    figures = {"ready_s": time.perf_counter() - before_import}
    if names:
        subject.seconds(Workload([(256, 16)] * 32, 1))
    for name in names:
        figures |= figure(name, subject.seconds(WORKLOADS[name]))
    for context in contexts:
        figures[f"after_{context}_tokens_per_s"] = subject.decoding_rate(context)
    return {name: round(value, 1) for name, value in figures.items()}


def parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("settings", nargs="*", type=parse_setting, help="NAME=VALUE, passed to LLM")
    parser.add_argument("--engine", choices=["inspan", "vllm"], default="inspan")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contexts", nargs="*", type=int, default=[], help="time one stream there")
    given = parser.parse_args()
    figures = measure(given.engine, given.model, given.only, dict(given.settings), given.contexts)
    print(json.dumps(figures))
