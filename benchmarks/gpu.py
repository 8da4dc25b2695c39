"""Make the table of offline figures, with vLLM beside Inspan where it is installed.

    python benchmarks/gpu.py [MODEL ...]

Each engine starts with empty kernel caches and runs the workloads, then starts once more.
"""

import argparse
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from sparse_gguf import write_sparse_gguf

HERE = Path(__file__).parent
CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "CUDA_CACHE_PATH",
)
RUN_SECONDS = 1800
NAMES = {"inspan": "Inspan", "vllm": "vLLM"}
Figures = dict[str, dict[str, dict[str, float]]]  # by shape, engine and measure


class Model(NamedTuple):
    shape: str
    flags: str = ""  # of offline.py
    beside_vllm: bool = False
    as_gguf: bool = False


def drafting(drafts: int, tokens_a_step: int, **drafter: str) -> str:
    """Flags that fix the acceptance, since random weights have none worth measuring."""
    config = drafter | {
        "num_speculative_tokens": drafts,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": tokens_a_step,
    }
    return f"speculative_config={shlex.quote(json.dumps(config))} {FEW_STREAMS}"


MAIN_WORKLOADS = "--only single batch64 prefill8k"
FEW_STREAMS = "--only single streams8"
MTP = drafting(3, 3, method="mtp")
DFLASH = drafting(7, 5, method="dflash", model=str(HERE / "shapes/qwen3.5-27b-dflash2"))
MODELS = {
    "llama-3.1-8b": Model("llama-3.1-8b", beside_vllm=True),
    "llama-3.1-8b-fp8": Model("llama-3.1-8b", f"quantization=fp8 {MAIN_WORKLOADS}", True),
    "qwen3-0.6b": Model("qwen3-0.6b", beside_vllm=True),
    "qwen3-30b-a3b": Model("qwen3-30b-a3b", beside_vllm=True),
    "llama-3.1-8b-awq": Model("llama-3.1-8b-awq", MAIN_WORKLOADS),
    "llama-3.1-8b-q4_k_m": Model("llama-3.1-8b", MAIN_WORKLOADS, as_gguf=True),
    "qwen3.5-9b": Model("qwen3.5-9b", MAIN_WORKLOADS),
    "gpt-oss-20b": Model("gpt-oss-20b", MAIN_WORKLOADS),
    "glm-4.5-air-awq": Model("glm-4.5-air-awq", "max_model_len=16384 --only single"),
    "gemma-3-4b": Model("gemma-3-4b", "max_model_len=65536 --only single"),
    "gemma-4-31b": Model("gemma-4-31b", "max_model_len=8192 --only single"),
    "gemma-4-26b-a4b": Model("gemma-4-26b-a4b", "--only single"),
    "devstral-small-2": Model("devstral-small-2", "--only single"),
    "deepseek-v2-lite": Model("deepseek-v2-lite", f"max_model_len=16384 {MAIN_WORKLOADS}"),
    "nemotron-3-nano": Model("nemotron-3-nano", MAIN_WORKLOADS),
    "qwq-32b": Model("qwq-32b", "--only single"),
    "qwen3.5-27b": Model("qwen3.5-27b", f"{FEW_STREAMS} prompt64 prompt512"),
    "qwen3.5-27b-mtp": Model("qwen3.5-27b", MTP),
    "qwen3.5-27b-dflash2": Model("qwen3.5-27b", DFLASH),
    "qwen3.5-27b-awq": Model("qwen3.5-27b-awq", FEW_STREAMS),
    "qwen3.5-27b-awq-mtp": Model("qwen3.5-27b-awq", MTP),
}


def empty_caches(folder: str) -> dict[str, str]:
    return {variable: f"{folder}/{variable}" for variable in CACHE_VARIABLES}


def measure(name: str, engine: str, warm_start: bool) -> dict[str, float]:
    model = MODELS[name]
    with tempfile.TemporaryDirectory() as caches:
        path = HERE / "shapes" / model.shape
        if model.as_gguf:
            path = write_sparse_gguf(path, Path(caches, "model.gguf"))
        env = os.environ | empty_caches(caches)

        def run(*flags: str) -> dict[str, float]:
            command = [sys.executable, HERE / "offline.py", path, *shlex.split(model.flags), *flags]
            output = subprocess.check_output(command, env=env, text=True, timeout=RUN_SECONDS)
            return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])

        figures = run("--engine", engine)
        if warm_start:
            figures["warm_ready_s"] = run("--engine", engine, "--only")["ready_s"]
    print(name, engine, json.dumps(figures), file=sys.stderr, flush=True)
    return figures


def speed_ratio(by_engine: dict[str, dict[str, float]], name: str) -> float:
    """Above one where Inspan is the faster."""
    ratio = by_engine["inspan"][name] / by_engine["vllm"][name]
    return ratio if name.endswith("_per_s") else 1 / ratio


def print_table(figures: Figures, engines: list[str]) -> None:
    compares = len(engines) > 1
    head = ["Shape", "Measure", *(NAMES[engine] for engine in engines), *["Speed ratio"] * compares]
    rows = [head, ["---"] * len(head)]
    for shape, by_engine in figures.items():
        for name in by_engine["inspan"]:
            cells = [shape, name, *(f"{own[name]:,}" for own in by_engine.values())]
            if "vllm" in by_engine:
                cells.append(f"{speed_ratio(by_engine, name):.2f}")
            rows.append(cells + [""] * (len(head) - len(cells)))
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--cold-only", action="store_true", help="leave out the second start")
    given = parser.parse_args()
    found = [engine for engine in NAMES if importlib.util.find_spec(engine)]
    if unknown := set(given.models) - set(MODELS):
        parser.error(f"there is no model called {unknown.pop()}")
    results = {
        name: {
            engine: measure(name, engine, not given.cold_only)
            for engine in found
            if engine == "inspan" or MODELS[name].beside_vllm
        }
        for name in given.models
    }
    print_table(results, found)
