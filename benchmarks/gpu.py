"""Make the table of offline figures, with vLLM beside Inspan where it is installed.

    python benchmarks/gpu.py [SHAPE ...] [--plot FILE.svg]

Each engine starts with empty kernel caches and runs the workloads, then starts once more.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


def measure(shape: str, engine: str, warm_start: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as caches:
        env = os.environ | {name: f"{caches}/{name}" for name in CACHE_VARIABLES}

        def run(*flags: str) -> dict[str, float]:
            command = [sys.executable, HERE / "offline.py", HERE / "shapes" / shape, *flags]
            output = subprocess.check_output(command, env=env, text=True, timeout=RUN_SECONDS)
            return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])

        figures = run("--engine", engine)
        if warm_start:
            figures["warm_ready_s"] = run("--engine", engine, "--only")["ready_s"]
    print(shape, engine, json.dumps(figures), file=sys.stderr, flush=True)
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
            rows.append([shape, name, *(f"{by_engine[engine][name]:,}" for engine in engines)])
            if compares:
                rows[-1].append(f"{speed_ratio(by_engine, name):.2f}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def plot(figures: Figures, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    ratios = {
        f"{shape} {name.removesuffix('_tokens_per_s').removesuffix('_ms')}": speed_ratio(both, name)
        for shape, both in figures.items()
        for name in both["inspan"]
        if "ready" not in name and "top_p" not in name  # which would dwarf the rest
    }
    _, axes = plt.subplots(figsize=(7, 0.9 + 0.3 * len(ratios)), layout="constrained")
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Inspan's speed over vLLM's", xlim=(0, 1.12 * max(ratios.values())))
    axes.invert_yaxis()
    plt.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=sorted(os.listdir(HERE / "shapes")))
    parser.add_argument("--plot", type=Path, help="draw the ratios to vLLM (needs matplotlib)")
    parser.add_argument("--cold-only", action="store_true", help="leave out the second start")
    given = parser.parse_args()
    found = [engine for engine in NAMES if importlib.util.find_spec(engine)]
    if given.plot and "vllm" not in found:
        parser.error("--plot compares with vLLM, which is not installed")
    results = {
        shape: {engine: measure(shape, engine, not given.cold_only) for engine in found}
        for shape in given.shapes
    }
    print_table(results, found)
    if given.plot:
        plot(results, given.plot)
