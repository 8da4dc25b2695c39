"""The requests that `bench` sends, and when. All of it follows from the seed."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# With its space, each is one token in common vocabularies, so lengths need no tokenizer.
_WORD_LIST = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work government
    number night point home water room mother area money story fact month lot right study book eye
    job word business issue side kind head house service friend father power hour game line end
    member law car city community name team minute idea body back parent face level office door
    health person art war history party result change morning reason research girl moment air
    teacher force education good new first last long great little own other old big high small
    large next early young important few public bad same able make know take see come think look
    want give use find tell ask seem feel try leave call
"""
WORDS = _WORD_LIST.split()


@dataclass(frozen=True)
class Workload:
    route: str
    requests: int
    warm_ups: int
    concurrency: int | None
    rate: float
    input_length: int
    output_length: int
    prefix_length: int
    length_spread: float
    sampling: dict[str, Any]
    seed: int
    burstiness: float = 1.0  # which is that of Poisson arrivals

    def bodies(self, model: str) -> Iterator[dict[str, Any]]:
        """Without end. Past the shared prefix each prompt is random from its first word on."""
        generator = random.Random(f"prompts {self.seed}")
        prefix = generator.choices(WORDS, k=self.prefix_length)
        while True:
            words = generator.choices(WORDS, k=self._vary(self.input_length, generator))
            prompt = " ".join(prefix + words)
            body = {
                "model": model,
                "max_tokens": self._vary(self.output_length, generator),
                "stream_options": {"include_usage": True},
                **self.sampling,
            }
            if self.route == "/chat/completions":
                yield {**body, "messages": [{"role": "user", "content": prompt}]}
            else:
                yield {**body, "prompt": prompt}

    def arrivals(self) -> Iterator[float]:
        """When each measured request is due, in seconds from the start."""
        generator = random.Random(f"arrivals {self.seed}")
        due = 0.0
        for _ in range(self.requests):
            yield due
            if math.isfinite(self.rate):
                due += generator.gammavariate(self.burstiness, 1 / (self.rate * self.burstiness))

    def _vary(self, length: int, generator: random.Random) -> int:
        reach = int(length * self.length_spread)
        return generator.randint(length - reach, length + reach)
