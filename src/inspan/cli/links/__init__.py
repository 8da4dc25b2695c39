"""`inspan links`: test every device, and every transport between them."""

import argparse
import json
from contextlib import closing

import msgspec

from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import locate_checkpoint
from inspan.cli.links.report import as_text, report_of
from inspan.cli.serve.flags import device_list
from inspan.cli.terminal import print_result
from inspan.core.errors import bad_setting
from inspan.core.settings import Settings, checked_settings
from inspan.engine.cluster.attach import attach
from inspan.engine.ladder.report import local_gpu_count, try_every_transport
from inspan.engine.launcher import open_launcher
from inspan.families import read_spec
from inspan.front.display import tell

_CPU_RANKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="also show what all-reduces cost it per token")
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        metavar="N",
        help="ranks to join (default: one for each GPU, or two on the CPU)",
    )
    add(
        "--pipeline-parallel-size",
        "-pp",
        type=int,
        metavar="N",
        help="stages to divide them into, each of -tp ranks (default: 1)",
    )
    add("--device-ids", type=device_list, metavar="0,1", help="the GPU of each rank")
    add("--distributed-executor-backend", help="mp (the default) for this machine, or ray")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    """The status is 0 if `inspan serve` could use these devices together."""
    settings = _settings(args)
    spec = read_spec(open_checkpoint(locate_checkpoint(settings)).config()) if args.model else None
    if args.tensor_parallel_size is None:
        size = max(1, _all_devices(settings) // settings.pipeline_parallel_size)
        settings = msgspec.structs.replace(settings, tensor_parallel_size=size)
    with closing(open_launcher(settings, 0, tell)) as launcher:
        report = report_of(try_every_transport(launcher, settings, tell), spec)
    print_result(json.dumps(report, indent=2) if args.json else as_text(report))
    return 0 if report["chosen"] else 1


def _settings(args: argparse.Namespace) -> Settings:
    given = {name: value for name, value in vars(args).items() if value is not None}
    del given["json"]
    if args.device_ids:
        stages = max(1, given.get("pipeline_parallel_size", 1))
        size = given.setdefault("tensor_parallel_size", max(1, len(args.device_ids) // stages))
        if (ranks := size * stages) != len(args.device_ids):
            raise bad_setting(
                f"--device-ids names {len(args.device_ids)} devices for {ranks} ranks.",
                "Leave -tp and -pp out.",
            )
    return checked_settings({"model": ""} | given)


def _all_devices(settings: Settings) -> int:
    if settings.device_ids:
        return len(settings.device_ids)
    if settings.distributed_executor_backend != "ray":
        return local_gpu_count(settings) or _CPU_RANKS
    attach()
    from inspan.engine.cluster.nodes import device_count  # imports Ray, which is optional

    return max(1, device_count())
