"""Measure the throughput and latency of any OpenAI-compatible server."""

import argparse
import json
import math
import secrets
import sys
from typing import Any

from inspan.cli.bench import saving
from inspan.cli.bench.workload import Workload
from inspan.cli.client import remote_flags
from inspan.cli.client.remote_flags import bad_flag
from inspan.cli.terminal import print_result
from inspan.server.options import DEFAULT_HOST, DEFAULT_PORT

_ROUTES = {"openai": "/completions", "vllm": "/completions", "openai-chat": "/chat/completions"}
_RANGES = {
    "num_prompts": (1, 10_000_000),
    "max_concurrency": (1, 1_000_000),
    "num_warmups": (0, 1_000_000),
    "random_input_len": (1, 10_000_000),
    "random_output_len": (1, 10_000_000),
    "random_prefix_len": (0, 10_000_000),
    "temperature": (0, 100),
    "port": (1, 65535),
}
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}
_SIZES = {"num_prompts": (100, 1000), "random_input_len": (256, 1024)}  # ours, and vLLM's
_METRICS = ("ttft", "itl", "tpot", "e2el")
_TYPES = ("dtype", "quantization", "kv_cache_dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mode", nargs="?", choices=["serve"], help="as in vLLM, with its default sizes")
    add("--base-url", "--url", metavar="URL", help="the server, in place of --host and --port")
    add("--host", help=f"default: {DEFAULT_HOST}")
    add("--port", type=int, help=f"default: {DEFAULT_PORT}")
    add("--backend", choices=_ROUTES, help="completions (default) or chat")
    add("--endpoint", metavar="PATH", help="the route, such as /v1/chat/completions")
    add("--model", help="default: the first model that the server lists")
    add("--served-model-name", metavar="NAME", help="sent in place of --model")
    add("--dataset-name", choices=["random"], help="there is no other")
    remote_flags.add_remote_arguments(parser)

    def add_count(*flags: str, default: int, meaning: str) -> None:
        add(*flags, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")

    add("--num-prompts", type=int, metavar="N", help="requests to measure (default: 100)")
    add_count("--num-warmups", default=0, meaning="requests to send before measuring")
    add("--max-concurrency", type=int, metavar="N", help="most open requests (default: no limit)")
    add(
        "--request-rate",
        type=float,
        default=math.inf,
        metavar="RATE",
        help="mean requests per second, as Poisson arrivals (default: all at once)",
    )
    add(
        "--burstiness",
        type=float,
        default=1.0,
        metavar="SHAPE",
        help="of the gamma distribution of gaps: below 1 they come in bursts (default: 1)",
    )
    add(
        "--random-input-len",
        "--input-len",
        type=int,
        metavar="N",
        help="tokens in a prompt (default: 256)",
    )
    add_count("--random-output-len", "--output-len", default=128, meaning="tokens in a reply")
    add_count("--random-prefix-len", default=0, meaning="further tokens that all prompts share")
    add(
        "--random-range-ratio",
        type=float,
        default=0.0,
        metavar="RATIO",
        help="vary both lengths by up to this share of them (default: 0)",
    )
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="run replies to their full length (the default); some servers reject the field",
    )
    for name, kind in _SAMPLING.items():
        add(_flag(name), type=kind, help="default: the server's")
    add("--seed", type=int, help="default: a new one, so that no run finds another's cached")
    add(
        "--metric-percentiles",
        default="50,90,99",
        metavar="LIST",
        help="the latency percentiles to report (default: %(default)s)",
    )
    add(
        "--percentile-metrics",
        default=",".join(_METRICS),
        metavar="LIST",
        help="the latencies in the table (default: %(default)s)",
    )
    saving.add_arguments(parser)
    add("--disable-tqdm", action="store_true", help="show no progress bar")
    add("--tokenizer", metavar="NAME", help="not needed: the server counts the tokens")
    add("--trust-remote-code", action="store_true", help="not needed either")
    add("--json", action="store_true", help="print JSON in place of the table")
    add(
        "--tune",
        action="store_true",
        help="send no load, but find and save the fastest kernel tiles for --model on this GPU",
    )
    for name in _TYPES:
        add(_flag(name), metavar="NAME", help="with --tune, as the model is served")


def run(args: argparse.Namespace) -> int:
    types = {name: value for name in _TYPES if (value := getattr(args, name))}
    if args.tune:
        return _tune(args, types)
    for name, value in types.items():
        raise bad_flag(f"Without --tune, {_flag(name)}", value, "The server's types are its own.")

    from inspan.cli.bench.load import run_load
    from inspan.cli.bench.report import as_table, failure_error, summarise
    from inspan.cli.client.api import Server

    for name, (ours, vllms) in _SIZES.items():
        if getattr(args, name) is None:
            setattr(args, name, vllms if args.mode else ours)
    for name in ("tokenizer", "trust_remote_code"):
        if getattr(args, name):
            print(f"{_flag(name)} is not needed. The server counts the tokens.", file=sys.stderr)
    _check_ranges(args)
    metrics = _metrics(args.percentile_metrics)
    saving.check(args)
    percentiles = _percentiles(args.metric_percentiles)
    server = Server(_url(args), remote_flags.api_key(args), remote_flags.silence_seconds(args))
    workload = _workload(args)
    measurement = run_load(
        server, args.served_model_name or args.model, workload, not args.disable_tqdm
    )
    report = summarise(measurement, workload, percentiles)
    table = as_table(report, percentiles, metrics)
    print_result(json.dumps(report, indent=2) if args.json else table)
    saving.save(args, report)
    if measurement.failures:
        raise failure_error(measurement)
    return 0


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _tune(args: argparse.Namespace, types: dict[str, str]) -> int:
    from inspan.cli.bench.tune import tune_tiles

    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name, value in vars(args).items():
        if name not in ("tune", "model", *_TYPES) and value != parser.get_default(name):
            raise bad_flag(f"With --tune, {_flag(name)}", value, "Leave it out.")
    if not args.model:
        raise bad_flag("With --tune, --model", "left out", "Name the model that you serve.")
    tune_tiles(args.model, types)
    return 0


def _check_ranges(args: argparse.Namespace) -> None:
    for name, (least, most) in _RANGES.items():
        value = getattr(args, name)
        if value is not None and not least <= value <= most:
            raise bad_flag(_flag(name), value, f"Use a number from {least} to {most:,}.")
    if not args.request_rate > 0:
        raise bad_flag("--request-rate", args.request_rate, "Use a number above 0, or inf.")
    if not 0 < args.burstiness < math.inf:
        raise bad_flag("--burstiness", args.burstiness, "Use a finite number above 0.")
    if not 0 <= args.random_range_ratio < 1:
        fix = "Use a number from 0 up to, but not including, 1."
        raise bad_flag("--random-range-ratio", args.random_range_ratio, fix)


def _percentiles(text: str) -> list[float]:
    try:
        percentiles = [float(part) for part in text.split(",")]
    except ValueError:
        percentiles = []
    if not percentiles or not all(0 <= percentile <= 100 for percentile in percentiles):
        raise bad_flag("--metric-percentiles", text, "List numbers from 0 to 100, like 50,90,99.")
    return sorted(set(percentiles))


def _metrics(text: str) -> list[str]:
    metrics = [name.strip() for name in text.split(",")]
    if not set(metrics) <= set(_METRICS):
        raise bad_flag("--percentile-metrics", text, f"List some of {','.join(_METRICS)}.")
    return metrics


def _route(args: argparse.Namespace) -> str:
    """Either flag implies the other."""
    is_chat = (args.endpoint or "").endswith("/chat/completions")
    route = _ROUTES[args.backend or ("openai-chat" if is_chat else "openai")]
    if args.endpoint and not (args.endpoint.endswith(route) and is_chat == ("chat" in route)):
        fix = f"Use /v1{route}, or another --backend."
        raise bad_flag("--endpoint", args.endpoint, fix)
    return route


def _url(args: argparse.Namespace) -> str:
    root = _root(args)
    if not args.endpoint:
        return root
    prefix = args.endpoint.removesuffix(_route(args)).strip("/")
    return f"{root.removesuffix('/v1')}/{prefix}".rstrip("/")


def _root(args: argparse.Namespace) -> str:
    if args.base_url is None:
        host = args.host or DEFAULT_HOST
        host = f"[{host.strip('[]')}]" if host.count(":") > 1 else host
        return remote_flags.api_root(f"{host}:{args.port or DEFAULT_PORT}")
    if args.host or args.port:
        raise bad_flag("With --host or --port, --base-url", args.base_url, "Use one or the other.")
    return remote_flags.api_root(args.base_url)


def _workload(args: argparse.Namespace) -> Workload:
    sampling: dict[str, Any] = {"ignore_eos": True} if args.ignore_eos else {}
    sampling |= {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    return Workload(
        route=_route(args),
        requests=args.num_prompts,
        warm_ups=args.num_warmups,
        concurrency=args.max_concurrency,
        rate=args.request_rate,
        input_length=args.random_input_len,
        output_length=args.random_output_len,
        prefix_length=args.random_prefix_len,
        length_spread=args.random_range_ratio,
        sampling=sampling,
        seed=secrets.randbelow(2**31) if args.seed is None else args.seed,
        burstiness=args.burstiness,
    )
