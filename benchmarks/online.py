"""Tabulate traffic.py's figures for Inspan, and then for vLLM if it is installed.

    python benchmarks/online.py MODEL [--only WORKLOAD ...] [FLAGS FOR BOTH ...]

Each starts with empty kernel caches. random_checkpoint.py writes a MODEL.
"""

import argparse
import importlib.util
import tempfile

import traffic
from gpu import empty_caches, print_table
from servers import serving, vllm_serving


def measure(engine: str, model: str, names: list[str], flags: list[str]) -> dict[str, float]:
    # Random weights loop, so Inspan's lookups would flatter it.
    start, own = (serving, ["--no-speculation"]) if engine == "inspan" else (vllm_serving, [])
    with (
        tempfile.TemporaryDirectory() as caches,
        start(model, ["--max-model-len", "32768", *own, *flags], empty_caches(caches)) as server,
    ):
        figures = {"ready_s": server.ready_seconds, **traffic.measure(server.url, names)}
    return {name: round(value, 1) for name, value in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument(
        "--only", nargs="*", choices=traffic.WORKLOADS, default=[*traffic.WORKLOADS]
    )
    given, shared = parser.parse_known_args()
    engines = [engine for engine in ("inspan", "vllm") if importlib.util.find_spec(engine)]
    found = {engine: measure(engine, given.model, given.only, shared) for engine in engines}
    print_table({given.model: found}, engines)
