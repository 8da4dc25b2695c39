"""Time the longest pause in a stream after each kind of fault, and a sleep. Prints JSON lines.

python benchmarks/recovery.py [--context 30000] [--random] MODEL [FLAGS OF inspan serve ...]
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from servers import Server, serving, wait_until_settled, write_model

SABOTAGE = Path(__file__).parents[1] / "tests" / "recovery" / "sabotage"
SPIN_TOKEN = 906  # a prompt that starts with it makes a sabotaged worker's kernel spin
FAULTS = ["worker_killed", "engine_killed", "worker_frozen", "kernel_spins", "sleep"]
IDLE_SECONDS = 5


def post(server: Server, route: str, **body: Any) -> Any:
    request = urllib.request.Request(
        server.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)


def stream(server: Server, prompt: list[int], tokens: int) -> Any:
    options = {"temperature": 0, "ignore_eos": True, "stream": True}
    return post(server, "/v1/completions", prompt=prompt, max_tokens=tokens, **options)


def longest_pause(server: Server, prompt: list[int], fault: Callable[[], object]) -> float:
    times, held = [], None
    with stream(server, prompt, 100) as reply:
        for line in reply:
            if line.startswith(b'data: {"error'):
                raise RuntimeError(line)
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                held = fault() if len(times) == 5 else held  # a reply stays open while it is held
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def card_mib() -> int:
    """In use on NVIDIA's first card, or 0 without one."""
    query = "nvidia-smi -i 0 --query-gpu=memory.used --format=csv,noheader,nounits"
    try:
        return int(subprocess.check_output(query.split()))
    except (OSError, subprocess.CalledProcessError):
        return 0


def costs(server: Server) -> dict[str, float]:
    replica, everyone = server.status()["replicas"][0], server.process.children(recursive=True)
    spare = [replica["spare"]["engine_pid"], *replica["spare"]["worker_pids"]]

    def own_mib(pids: list[int]) -> int:
        return sum(psutil.Process(pid).memory_full_info().uss for pid in pids if pid) >> 20

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in [server.process, *everyone])

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return {
        "idle_share_of_a_core": round((cpu_seconds() - before) / IDLE_SECONDS, 4),
        "spare_host_mib": own_mib(spare),
        "keeper_host_mib": own_mib(replica["keeper_pids"]),
        "card_mib": card_mib(),
        "cache_pages": replica["capacity"]["pages"],
    }


def sleeps(server: Server, prompt: list[int]) -> dict[str, float]:
    """The first sleep copies the weights. A wake ends with the first token of a request."""
    figures: dict[str, float] = {}
    for turn in ("first", "second"):
        start = time.perf_counter()
        post(server, "/sleep").close()
        figures[f"{turn}_sleep_s"] = time.perf_counter() - start
        figures["asleep_card_mib"] = card_mib()
        start = time.perf_counter()
        post(server, "/wake_up").close()
        stream(server, prompt[:16], 1).read()
        figures[f"{turn}_wake_s"] = time.perf_counter() - start
    return figures


def measure(server: Server, fault: str, prompt: list[int]) -> dict[str, float]:
    if fault == "sleep":
        return sleeps(server, prompt)
    wait_until_settled(server)
    replica, with_spare = server.status()["replicas"][0], card_mib()
    worker = replica["workers"][-1]["pid"]
    causes = {
        "worker_killed": lambda: os.kill(worker, signal.SIGKILL),
        "engine_killed": lambda: os.kill(replica["engine_pid"], signal.SIGKILL),
        "worker_frozen": lambda: os.kill(worker, signal.SIGSTOP),
        "kernel_spins": lambda: stream(server, [SPIN_TOKEN, 1], 1),
    }
    pause = longest_pause(server, prompt, causes[fault])
    return {f"{fault}_s": pause, "card_mib_before": with_spare, "card_mib_after": card_mib()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=30_000)
    parser.add_argument("--faults", default=",".join(FAULTS))
    parser.add_argument("--random", action="store_true", help="MODEL is one of benchmarks/shapes/")
    parser.add_argument("model")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    tokens = random.Random(0).choices(range(1000, 2000), k=given.context)
    with tempfile.TemporaryDirectory() as scratch:
        model, flags = given.model, ["--enable-sleep-mode", "--no-speculation", *given.flags]
        if given.random:
            write_model(Path(model), Path(scratch))
            model, flags = scratch, ["--load-format", "dummy", *flags]
        path = os.pathsep.join(filter(None, [str(SABOTAGE), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": path, "SABOTAGE_FOLDER": scratch, "XDG_STATE_HOME": scratch}
        with serving(model, flags, env) as running:
            print(json.dumps({"ready_s": round(running.ready_seconds, 1), **costs(running)}))
            for name in given.faults.split(","):
                found = measure(running, name, tokens)
                print(
                    json.dumps({key: round(value, 2) for key, value in found.items()}), flush=True
                )
