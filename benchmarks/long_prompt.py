"""Serve a shape with random weights, and time one very long prompt and the tokens after it.

python benchmarks/long_prompt.py benchmarks/shapes/gemma-3-4b 65000 [FLAGS OF SERVE ...]
"""

import argparse
import json
import random
import time
from urllib.request import urlopen

from servers import serving

NEW_TOKENS = 64
REPLY_SECONDS = 600

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("tokens", type=int)
    given, flags = parser.parse_known_args()
    prompt = random.Random(0).choices(range(1000, 30_000), k=given.tokens)
    with serving(given.model, ["--load-format", "dummy", "--no-speculation", *flags]) as server:

        def seconds(new_tokens: int) -> float:
            start = time.perf_counter()
            body = json.dumps({"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True})
            with urlopen(f"{server.url}/v1/completions", body.encode(), REPLY_SECONDS) as reply:
                assert json.load(reply)["usage"]["total_tokens"] == given.tokens + new_tokens
            return time.perf_counter() - start

        first, cached, longer = seconds(1), seconds(1), seconds(1 + NEW_TOKENS)
    figures = {
        "prompt_s": first,
        "cached_s": cached,
        "tokens_per_s": NEW_TOKENS / (longer - cached),
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
