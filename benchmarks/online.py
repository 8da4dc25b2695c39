"""Time a server with random weights through streaming clients, and print one JSON line.

python benchmarks/online.py benchmarks/shapes/llama-3.1-8b
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
import uvloop
from offline import WORKLOADS
from servers import Server, serving, write_model

LONG_CONTEXT = 32_000


class Clients:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._random = random.Random(0)

    async def stream(self, prompt_tokens: int, output_tokens: int) -> list[float]:
        """When each chunk arrived."""
        body = {
            "prompt": self._random.choices(range(1000, 30_000), k=prompt_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        times, tail = [], b""
        async with self._session.post("/v1/completions", json=body) as reply:
            async for data in reply.content.iter_any():
                if b"data:" in data:  # a keep-alive comment is not a token
                    times.append(time.perf_counter())
                tail = (tail + data)[-1000:]
        if b'"completion_tokens":%d' % output_tokens not in tail:
            raise RuntimeError(f"A stream ended early: {tail!r}")
        return times

    async def throughput(self, requests: list[tuple[int, int]]) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(self.stream(*request) for request in requests))
        return sum(output for _, output in requests) / (time.perf_counter() - start)

    async def step_ms(self, context: int) -> float:
        times = await self.stream(context, 128)
        return (times[-1] - times[0]) / 127 * 1000

    async def pause_for_a_prompt(self) -> float:
        bystander = asyncio.create_task(self.stream(128, 600))
        await asyncio.sleep(0.25)
        await self.stream(8192, 1)
        return float(np.diff(await bystander).max())


async def measure(server: Server) -> dict[str, float]:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector) as session:
        clients = Clients(session)
        await clients.throughput([(256, 16)] * 32)
        figures = {
            "ready_s": server.ready_seconds,
            "mixed256_tokens_per_s": await clients.throughput(WORKLOADS["mixed256"].requests),
            "short_step_ms": await clients.step_ms(128),
            "long_step_ms": await clients.step_ms(LONG_CONTEXT),
            "pause_for_8k_prompt_s": await clients.pause_for_a_prompt(),
        }
    return {name: round(value, 3) for name, value in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model(given.shape, Path(scratch))
        flags = ["--load-format", "dummy", "--max-model-len", "32768", "--no-speculation"]
        with serving(scratch, flags) as running:
            print(json.dumps(uvloop.run(measure(running))))
