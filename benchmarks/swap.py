"""How long a request waits for a model that has left, through `inspan serve`.

    python benchmarks/swap.py MODEL [OTHER] [--rounds 3] [flags of `inspan serve`]

Two models, or two copies of one, take turns under --max-loaded-models 1. A time runs from the
request to its one token, so it includes unloading the other model.
"""

import argparse
import http.client
import json
import statistics
import time

from servers import START_SECONDS, Server, serving

from inspan.front.residency.policy import PAUSE_SECONDS

NAMES = ("first", "second")


def ask(server: Server, name: str, prompt_tokens: int) -> tuple[float, int]:
    """The seconds that it took, and how many of the prompt's tokens were cached."""
    prompt = [100 + at % 5000 for at in range(prompt_tokens)]
    body = json.dumps({"model": name, "prompt": prompt, "max_tokens": 1})
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=START_SECONDS)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", body)
    reply = json.load(connection.getresponse())
    seconds = time.perf_counter() - start
    connection.close()
    if "error" in reply:
        raise SystemExit(reply["error"]["message"])
    return seconds, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("other", nargs="?")
    parser.add_argument("--rounds", type=int, default=3, help="Returns of each model.")
    parser.add_argument("--prompt-tokens", type=int, default=16)
    args, flags = parser.parse_known_args()
    both = [args.other or args.model, "--max-loaded-models", "1", "--served-model-name", *NAMES]
    with serving(args.model, [*both, *flags]) as server:
        print(f"Ready in {server.ready_seconds:.2f} s")
        print(f"{NAMES[0]}, loaded: {ask(server, NAMES[0], args.prompt_tokens)[0]:.2f} s")
        returns = []
        for turn in range(1, 2 * args.rounds + 2):
            time.sleep(PAUSE_SECONDS + 0.1)  # or the other model would still count as in use
            seconds, cached = ask(server, name := NAMES[turn % 2], args.prompt_tokens)
            returns += [seconds] * (turn > 1)
            how = "back" if turn > 1 else "loaded for the first time"
            print(f"{name}, {how}: {seconds:.2f} s, with {cached} tokens cached", flush=True)
        print(f"A return: median {statistics.median(returns):.2f} s, most {max(returns):.2f} s")


if __name__ == "__main__":
    main()
