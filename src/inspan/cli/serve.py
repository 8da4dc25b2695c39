"""`inspan serve`: its flags, which have vLLM's names and meanings."""

import argparse
import json
import os
import signal
import sys
from typing import NoReturn

from inspan.core.settings import Settings, checked_settings
from inspan.server.listener import listen
from inspan.server.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_SHUTDOWN_SECONDS,
    ServerOptions,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    _add_server_flags(parser)
    _add_model_flags(parser)
    _add_engine_flags(parser)
    _add_parallel_flags(parser)
    _add_recovery_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = checked_settings({k: v for k, v in given.items() if k in Settings.__struct_fields__})
    options = ServerOptions(
        model_names=tuple(args.served_model_name or [args.model]),
        **{k: v for k, v in given.items() if k in ServerOptions.__dataclass_fields__},
    )
    with listen(args.host or os.environ.get("INSPAN_HOST") or DEFAULT_HOST, args.port) as listener:
        # Until the server takes signals over there is nothing to tidy, and a KeyboardInterrupt
        # can be swallowed by an import.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))
        from inspan.server.lifecycle import serve  # slow to import, so mistakes are found first

        serve(settings, options, listener)
    _exit_now()


def _exit_now() -> NoReturn:
    """An ordinary exit would wait for the hub client's threads to finish a download."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help=f"the address to listen on (default: $INSPAN_HOST, or {DEFAULT_HOST})")
    add("--port", type=int, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)")
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="what clients call the model; replies use the first (default: MODEL)",
    )
    add("--enable-auto-tool-choice", action=argparse.BooleanOptionalAction)
    add("--tool-call-parser")
    add("--reasoning-parser")
    add("--default-chat-template-kwargs", type=json.loads)
    add("--response-role")


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", help="auto (the default), half, float16, bfloat16, float or float32")
    add("--load-format", help="auto (the default), safetensors, or dummy for random weights")
    add(
        "--skip-tokenizer-init",
        action=argparse.BooleanOptionalAction,
        help="take and give token ids only",
    )
    add(
        "--max-model-len",
        type=int,
        metavar="TOKENS",
        help="the most for a prompt and its output (default: the model's, or as much as fits)",
    )


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--max-num-seqs", type=int, metavar="N", help="sequences that run at once (default: 256)")
    add(
        "--max-num-batched-tokens",
        type=int,
        metavar="TOKENS",
        help="the most in one step (default: chosen for the device)",
    )
    add("--block-size", type=int, metavar="TOKENS", help="the size of a cache page (default: 16)")
    add(
        "--num-gpu-blocks-override",
        type=int,
        metavar="N",
        help="pages in the cache (default: as many as fit)",
    )
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="the share of the device's memory to take (default: 0.9 on a GPU)",
    )
    add("--enforce-eager", action=argparse.BooleanOptionalAction, help="capture no graphs")
    add("--seed", type=int, help="seeds the requests that bring no seed of their own")


def _add_parallel_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several devices").add_argument
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="ranks that split each layer")
    add(
        "--pipeline-parallel-size",
        "-pp",
        type=int,
        metavar="N",
        help="stages that split the layers",
    )
    add("--data-parallel-size", "-dp", type=int, metavar="N", help="replicas of the model")
    add(
        "--device-ids",
        type=lambda text: [int(part) for part in text.split(",")],
        metavar="0,1,…",
        help="the GPU of each rank",
    )
    add("--distributed-executor-backend", help="mp (the default), uni, or ray for a cluster")
    add("--transport", help="auto (the default), nccl, gloo, shm, rdma or tcp")
    add(
        "--disable-custom-all-reduce",
        action=argparse.BooleanOptionalAction,
        help="do not use Inspan's all-reduce kernel",
    )


def _add_recovery_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("recovery").add_argument
    add(
        "--stall-timeout",
        type=float,
        metavar="SECONDS",
        help="restart workers whose step makes no progress for this long (default: 25)",
    )
    add(
        "--max-restarts",
        type=int,
        metavar="N",
        help="give up after this many with no request ended between them (default: 8)",
    )
    add(
        "--shutdown-timeout",
        type=float,
        default=DEFAULT_SHUTDOWN_SECONDS,
        metavar="SECONDS",
        help="how long SIGTERM waits for open requests (default: %(default)g)",
    )
