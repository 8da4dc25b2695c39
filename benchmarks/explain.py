"""How long `inspan explain` takes on a large log, and its peak memory.

    python benchmarks/explain.py --megabytes 10 100

The goal is 100 MB in under 10 s, in memory that does not grow with the log.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_LAST_LINE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB.\n"


def serving(rng: random.Random) -> str:
    prefix = f"\x1b[1;36m(APIServer pid=1)\x1b[0m INFO 05-02 08:{rng.randrange(60):02}:11"
    prompt = " ".join(rng.randbytes(rng.randrange(1, 5)).hex() for _ in range(30))
    return (
        f"{prefix} [logger.py:43] Received request {rng.randbytes(16).hex()}: prompt: '{prompt}'\n"
        f'INFO: 127.0.0.1:{rng.randrange(65536)} - "POST /v1/completions HTTP/1.1" 200 OK\n'
        f"{prefix} [loggers.py:259] Avg generation throughput: {rng.randrange(900)}.0 tokens/s\n"
    )


def crash_loop(rng: random.Random) -> str:
    prefix = f"(EngineCore pid={rng.randrange(9999)}) ERROR 05-02 08:00:11 [core.py:946]"
    frame = f'{prefix}   File "/venv/vllm/v1/engine/core.py", line {rng.randrange(999)}, in step\n'
    return (
        "INFO 05-02 08:00:01 vLLM API server version 0.19.0\n"
        "INFO 05-02 08:00:02 world_size=2 rank=0\nINFO 05-02 08:00:03 vLLM is using nccl==2.27.7\n"
        f"{prefix} EngineCore failed to start.\n{prefix} Traceback (most recent call last):\n"
        f"{frame * 20}{prefix} {_LAST_LINE}RuntimeError: Engine core initialization failed.\n"
    )


def progress_bar(rng: random.Random) -> str:
    """One line with no end."""
    return f"Capturing CUDA graphs: {rng.randrange(100)}%|███████   | 36/51 [00:22<00:01]\r"


def measure(write: Callable[[random.Random], str], megabytes: int, path: Path) -> str:
    rng = random.Random(0)
    with path.open("wb") as log:
        log.write(b"INFO 05-02 08:00:00 Starting\n")
        while log.tell() < megabytes * 10**6:
            log.write(write(rng).encode())
        log.write(f"\n{_LAST_LINE}".encode())
    command = [sys.executable, "-m", "inspan", "explain", "--json", path]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    assert json.loads(output)["findings"][0]["cause"] == "gpu-out-of-memory"
    busy = usage.ru_utime + usage.ru_stime
    return f"{seconds:5.1f} s ({busy:.1f} s of CPU) {usage.ru_maxrss / 1024:4.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    sizes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        for kind in (serving, crash_loop, progress_bar):
            for size in sizes:
                result = measure(kind, size, Path(folder, "log"))
                print(f"{kind.__name__:13}{size:5} MB {result}", flush=True)
