"""The soak's mixed requests, each checked against the reply of the undisturbed server."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp

CLIENTS = 8
KINDS_OF_REQUEST = 24
DISCONNECT_SHARE = 0.1
WORDS = [f"w{number}" for number in range(2, 16)]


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


class Clients:
    def __init__(self, session: aiohttp.ClientSession, rng: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        self.longest_pause = 0.0  # in any stream of the last load
        self._session = session
        self._rng = rng
        self._kinds = [make_kind(rng) for _ in range(KINDS_OF_REQUEST)]
        self._expected: list[str] = []

    async def learn_replies(self) -> None:
        self._expected = await asyncio.gather(*map(self._whole, self._kinds))

    async def load(self, requests: int, midway: Callable[[], object] = lambda: None) -> None:
        self.longest_pause = 0.0
        plans = [
            (self._rng.randrange(KINDS_OF_REQUEST), self._rng.random()) for _ in range(requests)
        ]

        async def client() -> None:
            while plans:
                plan = plans.pop()
                if len(plans) == requests // 3:
                    midway()
                self.outcomes[await self._outcome(*plan)] += 1

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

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
                    self.longest_pause = max(self.longest_pause, pause)
                    if leaves and text:
                        reply.close()
                        break
        return text
