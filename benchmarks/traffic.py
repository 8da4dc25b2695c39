"""Time some traffic on a running OpenAI server, through streaming clients. Prints JSON lines.

python benchmarks/traffic.py http://127.0.0.1:8000 [--only WORKLOAD ...]

Prompts are random token ids, and the server needs a context of 32,768.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import aiohttp
import offline
import uvloop

Figures = dict[str, float]


class Clients:
    def __init__(self, session: aiohttp.ClientSession, model: str) -> None:
        self._session = session
        self._model = model
        self._random = random.Random()  # so that no earlier run's prompts are cached

    def prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(1000, 30_000), k=tokens)

    async def stream(self, prompt: list[int], output_tokens: int) -> list[float]:
        """How many seconds after the request each chunk arrived."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        payload, times, tail = aiohttp.JsonPayload(body), [], b""
        start = time.perf_counter()
        async with self._session.post("/v1/completions", data=payload) as reply:
            async for data in reply.content.iter_any():
                if b"data:" in data:  # a keep-alive comment is not a token
                    times.append(time.perf_counter() - start)
                tail = (tail + data)[-1000:]
        if b'"completion_tokens":%d' % output_tokens not in tail:
            raise RuntimeError(f"A stream ended early: {tail!r}")
        return times


async def at_once(name: str, clients: Clients) -> Figures:
    """One of the offline workloads."""
    requests, repeats, *_ = offline.WORKLOADS[name]
    runs = []
    for _ in range(repeats):
        prompts = [(clients.prompt(tokens), output) for tokens, output in requests]
        start = time.perf_counter()
        await asyncio.gather(*itertools.starmap(clients.stream, prompts))
        runs.append(time.perf_counter() - start)
    return offline.figure(name, statistics.median(runs))


async def arrivals(clients: Clients) -> Figures:
    """120 requests at random times, 12 a second, of 200 to 1,800 tokens in and 200 out."""
    draws = random.Random(0)
    delays = itertools.accumulate(draws.expovariate(12) for _ in range(120))
    requests = [(delay, clients.prompt(draws.randint(200, 1800))) for delay in delays]

    async def arrive(delay: float, prompt: list[int]) -> list[float]:
        await asyncio.sleep(delay)
        return await clients.stream(prompt, 200)

    streams = await asyncio.gather(*itertools.starmap(arrive, requests))
    return {
        "arrivals_first_token_ms": 1000 * statistics.median(times[0] for times in streams),
        "arrivals_later_token_ms": 1000 * statistics.mean((t[-1] - t[0]) / 199 for t in streams),
    }


async def agents(clients: Clients) -> Figures:
    """Four agents have 16,000 tokens each, and take six turns of 400 more in and 100 out."""

    async def agent() -> list[float]:
        history, firsts = clients.prompt(16_000), []
        for _ in range(6):
            history += clients.prompt(400)
            firsts.append((await clients.stream(history, 100))[0])
        return firsts[1:]

    start = time.perf_counter()
    turns = await asyncio.gather(*(agent() for _ in range(4)))
    return {
        "agents_s": time.perf_counter() - start,
        "agents_turn_first_token_ms": 1000 * statistics.median(itertools.chain(*turns)),
    }


async def long_context(clients: Clients) -> Figures:
    runs = [await clients.stream(clients.prompt(30_000), 32) for _ in range(3)]
    return {
        "prefill30k_ms": 1000 * statistics.median(times[0] for times in runs),
        "step_at_30k_ms": 1000 * statistics.median((t[-1] - t[0]) / 31 for t in runs),
    }


async def bystander(clients: Clients) -> Figures:
    """A stream's longest pause when a prompt of 8,192 tokens arrives."""
    stream = asyncio.create_task(clients.stream(clients.prompt(128), 150))
    await asyncio.sleep(0.25)
    await clients.stream(clients.prompt(8192), 1)
    return {"bystander_pause_ms": 1000 * max(b - a for a, b in itertools.pairwise(await stream))}


_AT_ONCE = ("single", "prompt64", "prompt512", "prefill8k", "batch64", "mixed256")
WORKLOADS: dict[str, Callable[[Clients], Awaitable[Figures]]] = {
    **{name: partial(at_once, name) for name in _AT_ONCE},
    **{workload.__name__: workload for workload in (arrivals, agents, long_context, bystander)},
}


async def _measure(url: str, names: Sequence[str]) -> Figures:
    figures: Figures = {}
    # vLLM closes a connection after 5 idle seconds, which can cross a request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        async with session.get("/v1/models") as reply:
            clients = Clients(session, (await reply.json())["data"][0]["id"])
        await asyncio.gather(*(clients.stream(clients.prompt(256), 16) for _ in range(32)))
        for name in names:
            found = await WORKLOADS[name](clients)
            print(json.dumps({key: round(value, 2) for key, value in found.items()}), flush=True)
            figures |= found
    return figures


def measure(url: str, names: Sequence[str]) -> Figures:
    return uvloop.run(_measure(url, names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    given = parser.parse_args()
    measure(given.url, given.only)
