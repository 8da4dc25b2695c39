"""Compare `inspan serve` on the CPU with transformers' generate() and llama.cpp, in a table.

python benchmarks/cpu.py [--model NAME] [--dtype bfloat16] [--rounds 3] [--quantised FILE ...]
                         [--llama-cpp PROGRAM FILE]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from servers import INSPAN, Server, llama_cpp_serving, serving

TOKENS = 128  # in, and out
CLIENTS = 16
LOAD_SECONDS = 600
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
# With a cache for each slot, one client is a tenth slower than on a server of one slot.
LLAMA_CPP_FLAGS = f"--parallel {CLIENTS} --ctx-size {CLIENTS * 4 * TOKENS} --kv-unified".split()
SINGLE, BATCH, READY, RESIDENT = "1 client", f"{CLIENTS} clients", "Ready, s", "Resident, GB"
DIGITS = {SINGLE: 1, BATCH: 0, READY: 1, RESIDENT: 2}


def served_tokens_per_second(server: Server, clients: int) -> float:
    """Streamed, with the prompts' time included. Every prompt is new, so none is cached."""
    flags = (
        f"--port {server.port} --num-prompts {clients} --input-len {TOKENS} "
        f"--output-len {TOKENS} --temperature 0 --json"
    )
    output = subprocess.check_output([*INSPAN, "bench", *flags.split()], timeout=LOAD_SECONDS)
    report = json.loads(output)
    assert report["total_output_tokens"] == clients * TOKENS, report
    return float(report["output_throughput"])


def resident_bytes(server: Server) -> int:
    """Pages that the processes share are counted for each."""
    family = [server.process, *server.process.children(recursive=True)]
    return sum(process.memory_info().rss for process in family)


def load_generate(name: str, dtype: str) -> Callable[[], float]:
    """A function that runs one request through generate(), and returns its tokens a second."""
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def tokens_per_second(tokens: int = TOKENS) -> float:
        prompt = torch.randint(model.config.vocab_size, (1, TOKENS))
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        start = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)
        return tokens / (time.perf_counter() - start)

    tokens_per_second(4)  # warms it up
    return tokens_per_second


def measure(server: Server) -> dict[str, float]:
    return {
        SINGLE: served_tokens_per_second(server, clients=1),
        BATCH: served_tokens_per_second(server, clients=CLIENTS),
        READY: server.ready_seconds,
        RESIDENT: resident_bytes(server) / 1e9,
    }


def cell(rounds: list[dict[str, float]], name: str) -> str:
    samples = [figures[name] for figures in rounds if name in figures]
    if not samples:
        return ""
    picks = statistics.median, min, max
    return "{} ({}–{})".format(*(f"{pick(samples):.{DIGITS[name]}f}" for pick in picks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--quantised", nargs="+", default=[], help="GGUF files of the same model")
    parser.add_argument(
        "--llama-cpp",
        nargs=2,
        metavar=("PROGRAM", "FILE"),
        help="a llama-server built for this processor, and the model as a GGUF file of --dtype",
    )
    args = parser.parse_args()

    plain = ["--dtype", args.dtype, "--no-speculation"]  # as the others decode
    ours = functools.partial(serving, flags=plain, env=NO_GPU)
    starts = {}
    for path in (None, *args.quantised):
        weights = Path(path).stem if path else args.dtype
        starts["Inspan", weights] = functools.partial(ours, path or args.model)
        if args.llama_cpp:
            program, unquantised = args.llama_cpp
            starts["llama.cpp", weights] = functools.partial(
                llama_cpp_serving, program, path or unquantised, LLAMA_CPP_FLAGS, NO_GPU
            )
    with ours(args.model) as server:  # downloads the model and builds the kernels
        kernels = server.status()["replicas"][0]["workers"][0]["kernels"]
    generate = load_generate(args.model, args.dtype)
    results: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    psutil.cpu_times_percent()  # counts from here
    for number in range(args.rounds):  # in turns, so that a busy spell slows every side
        print(f"Round {number + 1} of {args.rounds}", file=sys.stderr)
        for case, start in starts.items():
            with start() as server:
                results[case].append(measure(server))
        results["generate()", args.dtype].append({SINGLE: generate()})

    print(
        f"{args.model}, {TOKENS} tokens in and {TOKENS} out; kernels: {kernels}; "
        f"{torch.get_num_threads()} cores with {torch.backends.cpu.get_cpu_capability()}; "
        f"PyTorch {torch.__version__}, transformers {transformers.__version__}\n"
        f"A virtual machine's host took {psutil.cpu_times_percent().steal}% of the cores' time.\n"
        f"Tokens a second unless marked: the median of {args.rounds}, and the range.\n"
    )
    print(f"| Server | Weights | {' | '.join(DIGITS)} |\n|{'---|' * (2 + len(DIGITS))}")
    for case, rounds in results.items():
        print(f"| {' | '.join([*case, *(cell(rounds, name) for name in DIGITS)])} |")

    def median(server: str, name: str) -> float:
        return statistics.median(figures[name] for figures in results[server, args.dtype])

    single, batch = (median("Inspan", n) / median("generate()", SINGLE) for n in (SINGLE, BATCH))
    print(f"\nAgainst generate(): {single:.1f}× with {SINGLE}, and {batch:.1f}× with {BATCH}.")
    print("Targets: 2.5× and 11×, 6 s, 1.2 GB, and one client no slower on quantised weights.")


if __name__ == "__main__":
    main()
