"""Compare `inspan serve` on the CPU with transformers' generate(), and print a table.

python benchmarks/cpu.py [--model NAME] [--dtype bfloat16] [--rounds 3] [--quantised FILE ...]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from servers import INSPAN, Server, serving

TOKENS = 128  # in, and out
LOAD_SECONDS = 600
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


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


def print_row(label: str, samples: list[float], digits: int, ratio: str, target: str) -> None:
    median, least, most = (f"{pick(samples):.{digits}f}" for pick in (statistics.median, min, max))
    print(f"| {label} | {median} | {least}–{most} | {ratio} | {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--quantised", nargs="+", default=[], help="GGUF files of the same model")
    args = parser.parse_args()

    start = functools.partial(serving, args.model, ["--dtype", args.dtype], NO_GPU)
    with start() as server:  # downloads the model and builds the kernels
        kernels = server.status()["replicas"][0]["workers"][0]["kernels"]
    generate = load_generate(args.model, args.dtype)
    baseline, single, batch, ready, gigabytes = [], [], [], [], []
    packed: dict[str, list[float]] = {path: [] for path in args.quantised}
    for number in range(args.rounds):  # in turns, so that a busy spell slows both sides
        print(f"Round {number + 1} of {args.rounds}", file=sys.stderr)
        with start() as server:
            ready.append(server.ready_seconds)
            single.append(served_tokens_per_second(server, clients=1))
            batch.append(served_tokens_per_second(server, clients=16))
            gigabytes.append(resident_bytes(server) / 1e9)
        for path, samples in packed.items():
            with serving(path, ["--dtype", args.dtype], NO_GPU) as server:
                samples.append(served_tokens_per_second(server, clients=1))
        baseline.append(generate())

    def ratio(samples: list[float]) -> str:
        return f"{statistics.median(samples) / statistics.median(baseline):.1f}×"

    print(
        f"{args.model} in {args.dtype}, {TOKENS} tokens in and {TOKENS} out; kernels: {kernels}; "
        f"{torch.get_num_threads()} cores with {torch.backends.cpu.get_cpu_capability()}; "
        f"PyTorch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    print(f"| | Median of {args.rounds} | Range | Against generate() | Target |")
    print("|---|---|---|---|---|")
    print_row("transformers' generate(), tokens/s", baseline, 1, "", "")
    print_row("1 client, tokens/s", single, 1, ratio(single), "≥ 2.5×")
    for path, samples in packed.items():
        print_row(f"1 client, {Path(path).stem}", samples, 1, ratio(samples), "≥ unquantised")
    print_row("16 clients, tokens/s", batch, 1, ratio(batch), "≥ 11×")
    print_row("Ready with warm caches, s", ready, 1, "", "≤ 6")
    print_row("Resident in all processes, GB", gigabytes, 2, "", "≤ 1.2")


if __name__ == "__main__":
    main()
