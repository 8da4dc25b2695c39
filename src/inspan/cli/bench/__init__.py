"""Measure the throughput and latency of any OpenAI-compatible server."""

import argparse
import json
import math
import secrets
from typing import Any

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
_TYPES = ("dtype", "quantization", "kv_cache_dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", "--url", metavar="URL", help="the server, in place of --host and --port")
    add("--host", help=f"default: {DEFAULT_HOST}")
    add("--port", type=int, help=f"default: {DEFAULT_PORT}")
    add("--backend", choices=_ROUTES, default="openai", help="completions (default) or chat")
    add("--model", "--served-model-name", help="default: the first model that the server lists")
    remote_flags.add_remote_arguments(parser)

    def add_count(*flags: str, default: int, meaning: str) -> None:
        add(*flags, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")

    add_count("--num-prompts", default=100, meaning="requests to measure")
    add_count("--num-warmups", default=0, meaning="requests to send before measuring")
    add("--max-concurrency", type=int, metavar="N", help="most open requests (default: no limit)")
    add(
        "--request-rate",
        type=float,
        default=math.inf,
        metavar="RATE",
        help="mean requests per second, as Poisson arrivals (default: all at once)",
    )
    add_count("--random-input-len", "--input-len", default=256, meaning="tokens in a prompt")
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
    add("--temperature", type=float, help="default: the server's")
    add("--seed", type=int, help="default: a new one, so that no run finds another's cached")
    add(
        "--metric-percentiles",
        default="50,90,99",
        metavar="LIST",
        help="the latency percentiles to report (default: %(default)s)",
    )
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

    _check_ranges(args)
    percentiles = _percentiles(args.metric_percentiles)
    server = Server(_url(args), remote_flags.api_key(args), remote_flags.silence_seconds(args))
    workload = _workload(args)
    measurement = run_load(server, args.model, workload)
    report = summarise(measurement, workload, percentiles)
    print_result(json.dumps(report, indent=2) if args.json else as_table(report, percentiles))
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


def _url(args: argparse.Namespace) -> str:
    if args.base_url is None:
        host = args.host or DEFAULT_HOST
        host = f"[{host.strip('[]')}]" if host.count(":") > 1 else host
        return remote_flags.api_root(f"{host}:{args.port or DEFAULT_PORT}")
    if args.host or args.port:
        raise bad_flag("With --host or --port, --base-url", args.base_url, "Use one or the other.")
    return remote_flags.api_root(args.base_url)


def _workload(args: argparse.Namespace) -> Workload:
    sampling: dict[str, Any] = {"ignore_eos": True} if args.ignore_eos else {}
    if args.temperature is not None:
        sampling["temperature"] = args.temperature
    return Workload(
        route=_ROUTES[args.backend],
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
    )
