"""Send mixed requests to a server while killing and freezing its processes, and check each reply.

    python benchmarks/soak.py [--requests 2000] [--faults 25] [MODEL [FLAGS OF inspan serve ...]]

Every reply must equal the one that the undisturbed server gave. It also reports the longest pause
in any stream after each kind of fault, and exits with 1 if anything was lost, wrong or leaked.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import aiohttp
import psutil
from servers import serving

CLIENTS = 8
KINDS_OF_REQUEST = 24
DISCONNECT_SHARE = 0.1
WAIT_SECONDS = 300
MOST_GROWTH_MB = 30
MOST_NEW_FILES = 2 * CLIENTS  # connections come and go
WORDS = "the quick river bends past an old mill where nobody has worked for years".split()  # noqa: SIM905


class Kind(NamedTuple):
    route: str
    body: dict[str, Any]


def make_kind(rng: random.Random) -> Kind:
    text = " ".join(rng.choices(WORDS, k=rng.choice([3, 20, 80])))
    body = {"max_tokens": rng.choice([4, 16, 40]), "seed": rng.randrange(99), "ignore_eos": True}
    body |= rng.choice(
        [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "presence_penalty": 1}]
    )
    if rng.random() < 0.5:
        return Kind("/v1/completions", {"prompt": text, **body})
    return Kind("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **body})


def text_in(reply: dict[str, Any]) -> str:
    choice = reply["choices"][0]
    return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process, seed: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.pauses: defaultdict[str, float] = defaultdict(float)
        self._session = session
        self._server = server
        self._rng = random.Random(seed)
        self._kinds = [make_kind(self._rng) for _ in range(KINDS_OF_REQUEST)]
        self._expected: list[str] = []
        self._last_fault = "no fault"

    async def learn_replies(self) -> None:
        self._expected = await asyncio.gather(*map(self._whole, self._kinds))

    async def status_when(self, holds: Any) -> dict[str, Any]:
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline and self._server.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with self._session.get("/status") as reply:
                    if holds(status := await reply.json()):
                        return status
            await asyncio.sleep(0.1)
        raise SystemExit("The server has ended, or did not become ready.")

    async def load(self, requests: int, with_fault: bool) -> None:
        """The fault comes once half of the requests have been sent."""
        plans = [
            (self._rng.randrange(KINDS_OF_REQUEST), self._rng.random()) for _ in range(requests)
        ]
        halfway = asyncio.Event()

        async def client() -> None:
            while plans:
                plan = plans.pop()
                if len(plans) <= requests // 2:
                    halfway.set()
                self.outcomes[await self._outcome(*plan)] += 1

        faults = [self._cause_fault(halfway)] if with_fault else []
        await asyncio.gather(*faults, *(client() for _ in range(CLIENTS)))

    async def footprint(self) -> tuple[float, int, int]:
        """Megabytes and open files of the front and the engines, and the number of processes."""
        await self.status_when(
            lambda s: not any(r["occupancy"]["pages_used"] for r in s["replicas"])
        )
        lasting = [self._server, *self._server.children()]
        megabytes = sum(process.memory_info().rss for process in lasting) / 1e6
        files = sum(process.num_fds() for process in lasting)
        return round(megabytes, 1), files, 1 + len(self._server.children(recursive=True))

    async def _cause_fault(self, halfway: asyncio.Event) -> None:
        await halfway.wait()
        before = await self.status_when(lambda status: status["state"] == "ready")
        replica = self._rng.choice(before["replicas"])
        victims = [("worker", self._rng.choice(replica["workers"])["pid"])] * 3
        who, pid = self._rng.choice([*victims, ("engine", replica["engine_pid"])])
        what, number = self._rng.choice(
            [("killed", signal.SIGKILL)] * 2 + [("frozen", signal.SIGSTOP)]
        )
        self._last_fault = f"{who} {what}"
        os.kill(pid, number)
        await self.status_when(
            lambda status: (
                status["restarts"] > before["restarts"]
                and all(replica["state"] == "ready" for replica in status["replicas"])
            )
        )

    async def _outcome(self, index: int, chance: float) -> str:
        kind, leaves = self._kinds[index], chance < DISCONNECT_SHARE
        try:
            text = await (self._streamed(kind, leaves) if chance < 0.6 else self._whole(kind))
        except (aiohttp.ClientError, asyncio.TimeoutError, KeyError) as error:
            print(f"Lost a request: {error!r}", file=sys.stderr)
            return "lost"
        if leaves:
            return "disconnected" if self._expected[index].startswith(text) else "wrong"
        return "right" if text == self._expected[index] else "wrong"

    async def _whole(self, kind: Kind) -> str:
        async with self._session.post(kind.route, json=kind.body) as reply:
            return text_in(await reply.json())

    async def _streamed(self, kind: Kind, leaves: bool) -> str:
        text, last = "", time.monotonic()
        async with self._session.post(kind.route, json=kind.body | {"stream": True}) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    text += text_in(json.loads(line[6:]))
                    pause, last = time.monotonic() - last, time.monotonic()
                    self.pauses[self._last_fault] = max(self.pauses[self._last_fault], pause)
                    if leaves and text:
                        reply.close()
                        break
        return text


async def run(given: argparse.Namespace, server: psutil.Process, url: str) -> bool:
    timeout = aiohttp.ClientTimeout(total=WAIT_SECONDS)
    async with aiohttp.ClientSession(url, timeout=timeout) as session:
        soak = Soak(session, server, given.seed)
        await soak.learn_replies()
        rounds = given.faults + 1
        for index in range(rounds):
            await soak.load((given.requests + index) // rounds, with_fault=index > 0)
            if index == 0:
                first = await soak.footprint()
        last = await soak.footprint()
        restarts = (await soak.status_when(bool))["restarts"]
    pauses = {fault: round(seconds, 1) for fault, seconds in soak.pauses.items()}
    names = "megabytes", "open_files", "processes"
    footprints = dict(zip(names, zip(first, last, strict=True), strict=True))
    print(
        json.dumps({**soak.outcomes, "restarts": restarts, "longest_pause_s": pauses, **footprints})
    )
    allowed = MOST_GROWTH_MB, MOST_NEW_FILES, 0
    is_flat = all(
        end - start <= most for start, end, most in zip(first, last, allowed, strict=True)
    )
    return is_flat and not soak.outcomes["lost"] and not soak.outcomes["wrong"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with serving(arguments.model, ["--dtype", "float32", *arguments.flags]) as running:
        passed = asyncio.run(run(arguments, running.process, running.url))
    sys.exit(0 if passed else 1)
