"""One stream of real text with the default speculation and without, through `inspan serve`.

python benchmarks/speculation.py [MODEL] [--rounds 3] [FLAG ...]
"""

import argparse
import json
import statistics
import time
import urllib.request
from pathlib import Path

from servers import Server, serving

TOKENS = 200
FILE = Path(__file__).with_name("smoke.py").read_text()
PROMPTS = {
    "Rewriting a file": f"```python\n{FILE}```\n\nRewrite this with `MODEL` renamed to `NAME`.",
    "Free prose": "Write a long story about a lighthouse keeper who finds a map.",
}


def tokens_per_second(server: Server, prompt: str, seed: int) -> float:
    """Prose is sampled, since a small model's greedy text loops, which would flatter lookups."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": TOKENS,
        "temperature": 0 if FILE in prompt else 0.7,
        "seed": seed,
    }
    url, headers = f"{server.url}/v1/chat/completions", {"Content-Type": "application/json"}
    start = time.perf_counter()
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600
    ) as reply:
        return json.load(reply)["usage"]["completion_tokens"] / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    given, flags = parser.parse_known_args()
    with serving(given.model, ["--no-speculation"]) as plain, serving(given.model, flags) as ours:
        print("| Work | Plain | With drafts | Gain |\n|---|---|---|---|")
        for name, prompt in PROMPTS.items():
            # In turns, so that a busy spell slows both. The first round only caches the prompt.
            _, *rounds = (
                [tokens_per_second(server, prompt, seed) for server in (plain, ours)]
                for seed in range(1 + given.rounds)
            )
            before, after = map(statistics.median, zip(*rounds, strict=True))
            gain = statistics.median(drafted / alone for alone, drafted in rounds)
            print(f"| {name} | {before:.1f} | {after:.1f} | {gain:.2f}× |")


if __name__ == "__main__":
    main()
