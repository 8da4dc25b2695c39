"""Send mixed requests to a server while killing and freezing its processes, and check each reply.

    python benchmarks/soak.py [--requests 2000] [--faults 25] [MODEL [FLAGS OF inspan serve ...]]

It exits with 1 if a reply was lost or changed, if anything grew or was left running, or if there
was a restart that no fault explains.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import servers
from soak_clients import CLIENTS, Clients

WAIT_SECONDS = 300
MOST_GROWTH = {"megabytes": 30, "open_files": 2 * CLIENTS, "processes": 0}  # connections vary
VICTIMS = {"worker": 10, "engine": 4, "spare worker": 2, "spare engine": 1, "keeper": 1}
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
FROZEN_SHARE = 0.2
HURRIED_SHARE = 0.15  # of the faults, which do not wait for the next spare
SMALL_CACHE = ["--max-model-len", "512", "--num-gpu-blocks-override", "64"]  # so pages are reused
SMALL_CACHE += ["--kv-offloading-size", "0.002"]  # and the tier is soon full
Report = dict[str, Any]


def pids_in(replica: dict[str, Any]) -> dict[str, list[int]]:
    spare = replica["spare"]
    return {
        "worker": [worker["pid"] for worker in replica["workers"]],
        "engine": [replica["engine_pid"]],
        "spare worker": spare["worker_pids"],
        "spare engine": [spare["engine_pid"]] * (spare["state"] == "ready"),
        "keeper": replica["keeper_pids"],
    }


def all_pids(status: dict[str, Any]) -> set[int]:
    return {pid for one in status["replicas"] for pids in pids_in(one).values() for pid in pids}


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.pauses: dict[str, float] = {}
        self.restarts_caused = 0
        self._session = session
        self._server = server
        self._rng = random.Random(seed)
        self._seen: set[psutil.Process] = set()
        self.clients = Clients(session, self._rng)

    async def status_when(self, holds: Callable[[Any], object]) -> dict[str, Any]:
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline and self._server.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with self._session.get("/status") as reply:
                    if holds(status := await reply.json()):
                        return status
            await asyncio.sleep(0.1)
        raise SystemExit("The server has ended, or did not become ready.")

    async def load_with_fault(self, requests: int) -> None:
        is_hurried = self._rng.random() < HURRIED_SHARE
        before = await self.status_when(bool if is_hurried else servers.is_settled)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(map(psutil.Process, all_pids(before)))
        replica = self._rng.choice(before["replicas"])
        present = {who: pids for who, pids in pids_in(replica).items() if pids}
        (who,) = self._rng.choices(list(present), [VICTIMS[who] for who in present])
        what = "frozen" if self._rng.random() < FROZEN_SHARE else "killed"
        pid, fault = self._rng.choice(present[who]), f"{who} {what}"
        self.faults[fault] += 1
        await self.clients.load(requests, lambda: os.kill(pid, SIGNALS[what]))
        if who in ("worker", "engine"):
            self.restarts_caused += 1
            fault += "" if present.get("spare worker") else ", with no spare ready"
        self.pauses[fault] = max(self.pauses.get(fault, 0), round(self.clients.longest_pause, 2))
        await self._replaced(pid)

    async def footprint(self, had_keepers: bool = False) -> dict[str, float]:
        """Of the front and its children. A lost keeper comes back with a full restart."""
        while had_keepers:
            status = await self.status_when(servers.is_settled)
            if not (bare := [one for one in status["replicas"] if not one["keeper_pids"]]):
                break
            os.kill(pid := bare[0]["workers"][0]["pid"], signal.SIGKILL)
            self.restarts_caused += 1
            await self._replaced(pid)
            await self.clients.load(CLIENTS)
        current = all_pids(await self.status_when(servers.is_settled))
        await self.status_when(
            lambda s: not any(r["occupancy"]["pages_used"] for r in s["replicas"])
        )
        lasting = [self._server, *self._server.children()]
        strays = [one for one in self._seen if one.pid not in current and is_alive(one)]
        return {
            "megabytes": round(sum(process.memory_info().rss for process in lasting) / 1e6, 1),
            "open_files": sum(process.num_fds() for process in lasting),
            "processes": len(self._server.children(recursive=True)) + len(strays),
        }

    async def _replaced(self, pid: int) -> None:
        await self.status_when(
            lambda status: (
                pid not in all_pids(status)
                and all(replica["state"] == "ready" for replica in status["replicas"])
            )
        )


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def hogs(count: int) -> Iterator[None]:
    """Each has a session of its own, or the kernel might give them one share between them."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(99999))"
    command = [sys.executable, "-S", "-c", code]
    with contextlib.ExitStack() as running:
        for _ in range(count):
            hog = running.enter_context(subprocess.Popen(command, start_new_session=True))
            running.callback(hog.kill)
        yield


async def run(given: argparse.Namespace, server: servers.Server, shard: int) -> Report:
    timeout = aiohttp.ClientTimeout(total=WAIT_SECONDS)
    rounds = (given.faults + shard) // given.shards + 1
    requests = (given.requests + shard) // given.shards
    async with aiohttp.ClientSession(server.url, timeout=timeout) as session:
        soak = Soak(session, server.process, given.seed * given.shards + shard)
        await soak.clients.learn_replies()
        had_keepers = bool(server.status()["replicas"][0]["keeper_pids"])
        first = await soak.footprint()
        with hogs(given.hogs):
            await soak.clients.load(requests // rounds)
            soak.pauses["no fault"] = round(soak.clients.longest_pause, 2)
            for index in range(1, rounds):
                if time.time() < given.until:
                    await soak.load_with_fault((requests + index) // rounds)
        outcomes = dict(soak.clients.outcomes)
        last = await soak.footprint(had_keepers)
        status = await soak.status_when(bool)
    report = {
        "outcomes": outcomes,
        "faults": soak.faults,
        "restarts": status["restarts"],
        "unexplained_restarts": status["restarts"] - soak.restarts_caused,
        "longest_pause_s": soak.pauses,
        "growth": {name: round(last[name] - first[name], 1) for name in first},
    }
    if not has_passed(report) or soak.clients.outcomes.keys() - {"right", "disconnected"}:
        raise SystemExit(json.dumps(report))  # which shows the server's log
    return report


def has_passed(report: Report) -> bool:
    is_flat = all(report["growth"][name] <= most for name, most in MOST_GROWTH.items())
    return is_flat and not report["unexplained_restarts"]


def run_shard(given: argparse.Namespace, shard: int) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        model, flags = given.model, ["--dtype", "float32", *given.flags]
        if given.random:
            servers.write_model(Path(model), Path(scratch))
            model, flags = scratch, ["--load-format", "dummy", *SMALL_CACHE, *flags]
        with servers.serving(model, flags, {"XDG_STATE_HOME": scratch}) as server:
            return asyncio.run(run(given, server, shard))


def merged(reports: list[Report]) -> Report:
    """Counts are added, and of pauses and growth the worst is taken."""
    whole: Report = {}
    for name, first in reports[0].items():
        values = [report[name] for report in reports]
        if isinstance(first, dict):
            join = sum if name in ("outcomes", "faults") else max
            keys = sorted({key for value in values for key in value})
            whole[name] = {key: join(one[key] for one in values if key in one) for key in keys}
        else:
            whole[name] = sum(values)
    return whole


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--requests", type=int, default=2000)
    add("--faults", type=int, default=25)
    add("--seed", type=int, default=0)
    add("--shards", type=int, default=1, help="servers that share the faults, all at once")
    add("--seconds", type=float, default=float("inf"), help="cause no fault after so long")
    add("--hogs", type=int, default=0, help="busy loops that start once the server has warmed up")
    add("--random", action="store_true", help="MODEL is one of benchmarks/shapes/")
    add("--forked", action="store_true", help="fork workers as the tests do, to save CPU time")
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    arguments.until = time.time() + arguments.seconds
    if arguments.forked:
        sys.path.append(str(Path(__file__).parents[1]))
        from tests import forkserver

        forkserver.install()
        servers.INSPAN[:] = forkserver.inspan_command()
    with ProcessPoolExecutor(arguments.shards, multiprocessing.get_context("fork")) as pool:
        shards = [pool.submit(run_shard, arguments, shard) for shard in range(arguments.shards)]
    failures = [failure for shard in shards if (failure := shard.exception())]
    for failure in failures:
        print(f"A shard failed: {failure!r}", file=sys.stderr)
    if reports := [shard.result() for shard in shards if not shard.exception()]:
        print(json.dumps(merged(reports)))
    sys.exit(bool(failures))
