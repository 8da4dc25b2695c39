"""How soon an evicted prompt comes back, and what that costs other streams, through `inspan serve`.

    python benchmarks/tiers.py MODEL [--prompt-tokens 30000] [flags of `inspan serve`]

The device gets room for four prompts and the streams, and six prompts take turns, so each has been
evicted when it comes again. The streams are timed beside such returns, and beside as many requests
for a prompt that is still on the device.
"""

import argparse
import http.client
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families
from servers import START_SECONDS, Server, serving

PROMPTS, FITTING, PAGE = 6, 4, 16


def call(server: Server, route: str, body: bytes | None = None) -> tuple[float, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=START_SECONDS)
    start = time.perf_counter()
    connection.request("POST" if body else "GET", route, body)
    reply = connection.getresponse()
    content, seconds = reply.read(), time.perf_counter() - start
    connection.close()
    if reply.status != 200:
        raise SystemExit(content.decode())
    return seconds, content


def ask(server: Server, body: bytes) -> tuple[float, int]:
    """The seconds that it took, and how many of the prompt's tokens were cached."""
    seconds, reply = call(server, "/v1/completions", body)
    return seconds, json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]


def body_of(seed: int, tokens: int, **fields: object) -> bytes:
    prompt = random.Random(seed).choices(range(100, 1000), k=tokens)
    return json.dumps({"prompt": prompt, "max_tokens": 1, "seed": seed, **fields}).encode()


def moved(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(call(server, "/metrics")[1].decode())
    own = (one for one in families if one.name == "inspan:kv_tier_moved_bytes")
    return {sample.labels["way"]: sample.value for one in own for sample in one.samples}


def streams_beside(server: Server, args: argparse.Namespace, bodies: list[bytes]) -> float:
    """Their tokens a second, while these are sent evenly over --seconds."""
    own = body_of(0, 8, max_tokens=args.stream_tokens, n=args.streams, ignore_eos=True)
    with ThreadPoolExecutor() as threads:
        streams, start = threads.submit(ask, server, own), time.perf_counter()
        for at, body in enumerate(bodies):
            due = start + (at + 0.2) * args.seconds / len(bodies)
            time.sleep(max(due - time.perf_counter(), 0))
            if ask(server, body)[1] < args.prompt_tokens - 2 * PAGE:
                print("A prompt was not whole in the cache.")
        if streams.done():
            print("The streams ended too soon: raise --stream-tokens.")
        return args.streams * args.stream_tokens / streams.result()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--prompt-tokens", type=int, default=30_000)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--stream-tokens", type=int, default=400)
    parser.add_argument(
        "--seconds", type=float, default=2.4, help="For three requests beside them."
    )
    parser.add_argument("--rounds", type=int, default=2)
    args, flags = parser.parse_known_args()
    tokens = FITTING * args.prompt_tokens + args.streams * (args.stream_tokens + 2 * PAGE)
    bodies = [body_of(seed, args.prompt_tokens) for seed in range(1, PROMPTS + 1)]
    sizes = ["--num-gpu-blocks-override", str(tokens // PAGE + FITTING), "--no-speculation"]
    with serving(args.model, [*sizes, *flags]) as server:

        def show(what: str, own: list[bytes]) -> float:
            times, cached = zip(*(ask(server, body) for body in own), strict=True)
            each = ", ".join(f"{seconds * 1000:.0f}" for seconds in times)
            print(f"{what}: {each} ms, with at least {min(cached):,} tokens cached", flush=True)
            return float(statistics.median(times))

        computed = show("Computed", bodies)
        show("From the host, which is still growing", bodies)
        before = moved(server)["load"]
        back = show("From the host", bodies)
        size = (moved(server)["load"] - before) / PROMPTS
        show("On the device", bodies[-1:] * 3)
        print(f"A return moves {size / 1e9:.2f} GB, and is {computed / back:.1f} times sooner.")
        rates: dict[str, list[float]] = {"hits": [], "returns": []}
        for _ in range(args.rounds):
            rates["hits"].append(streams_beside(server, args, bodies[-1:] * 3))
            before = moved(server)["save"]
            rates["returns"].append(streams_beside(server, args, bodies[:3]))
            print(f"Saved beside the returns: {(moved(server)['save'] - before) / 1e9:.2f} GB")
            bodies = bodies[3:] + bodies[:3]
        for what, own in rates.items():
            print(f"Streams beside {what}: {', '.join(f'{rate:.1f}' for rate in own)} tokens/s")
        loss = 1 - statistics.mean(rates["returns"]) / statistics.mean(rates["hits"])
        print(f"They lose {loss:.1%}. Bytes moved: {moved(server)}")


if __name__ == "__main__":
    main()
