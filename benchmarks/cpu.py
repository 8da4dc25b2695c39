"""Compare `inspan serve` on the CPU with transformers' generate(), and print a table.

python benchmarks/cpu.py [--model NAME] [--dtype bfloat16] [--rounds 3]
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers

INSPAN = [sys.executable, "-m", "inspan"]
TOKENS = 128  # in, and out
START_SECONDS, LOAD_SECONDS, STOP_SECONDS = 600, 600, 30


@dataclass
class Server:
    process: psutil.Popen
    port: int
    ready_seconds: float

    def tokens_per_second(self, clients: int) -> float:
        """Streamed, with the prompts' time included. Every prompt is new, so none is cached."""
        flags = (
            f"--port {self.port} --num-prompts {clients} --input-len {TOKENS} "
            f"--output-len {TOKENS} --temperature 0 --json"
        )
        output = subprocess.check_output([*INSPAN, "bench", *flags.split()], timeout=LOAD_SECONDS)
        report = json.loads(output)
        assert report["total_output_tokens"] == clients * TOKENS, report
        return float(report["output_throughput"])

    def resident_bytes(self) -> int:
        """Pages that the processes share are counted for each."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_info().rss for process in family)


def get_status(port: int) -> Any:
    """None until the server answers."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/status")
        return json.load(connection.getresponse())


@contextlib.contextmanager
def serving(model: str, dtype: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*INSPAN, "serve", model, *f"--dtype {dtype} --host 127.0.0.1 --port {port}".split()]
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, env=no_gpu)
        try:
            while (get_status(port) or {}).get("state") != "ready":
                if process.poll() is not None or time.perf_counter() > start + START_SECONDS:
                    log.seek(0)
                    sys.exit(f"The server did not start:\n{log.read()}")
                time.sleep(0.05)
            yield Server(process, port, time.perf_counter() - start)
        finally:
            with contextlib.suppress(psutil.Error):
                process.terminate()
                process.wait(STOP_SECONDS)
            with contextlib.suppress(psutil.Error):
                process.kill()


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
    args = parser.parse_args()

    with serving(args.model, args.dtype) as server:  # downloads the model and builds the kernels
        kernels = get_status(server.port)["replicas"][0]["workers"][0]["kernels"]
    generate = load_generate(args.model, args.dtype)
    baseline, single, batch, ready, gigabytes = [], [], [], [], []
    for number in range(args.rounds):  # in turns, so that a busy spell slows both sides
        print(f"Round {number + 1} of {args.rounds}", file=sys.stderr)
        with serving(args.model, args.dtype) as server:
            ready.append(server.ready_seconds)
            single.append(server.tokens_per_second(clients=1))
            batch.append(server.tokens_per_second(clients=16))
            gigabytes.append(server.resident_bytes() / 1e9)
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
    print_row("16 clients, tokens/s", batch, 1, ratio(batch), "≥ 11×")
    print_row("Ready with warm caches, s", ready, 1, "", "≤ 6")
    print_row("Resident in all processes, GB", gigabytes, 2, "", "≤ 1.2")


if __name__ == "__main__":
    main()
