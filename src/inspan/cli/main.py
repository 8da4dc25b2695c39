"""The `inspan` command: picks a subcommand, and turns its failures into a few lines."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from inspan.cli.parser import Parser
from inspan.core.errors import Cause, InspanError
from inspan.core.version import __version__

# Each is a module of this package, with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "serve": "Serve a model over HTTP.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "chat": "Chat with a running server.",
    "bench": "Measure the throughput and latency of an OpenAI-compatible server.",
    "doctor": "Examine this machine, or every node of a cluster, for known faults.",
    "explain": "Find the cause of a failure in a log.",
    "links": "Test the devices, and every transport between them.",
}
_FAULT = 1
_BAD_USAGE = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except InspanError as error:
        print(f"inspan: {error}", file=sys.stderr)
        return _BAD_USAGE if error.cause == Cause.BAD_SETTING else _FAULT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(argv: list[str]) -> int:
    if not argv or argv[0] not in _COMMANDS:
        _show_overview(argv)
    name, *rest = argv
    # Only this one, to start quickly.
    command = importlib.import_module(f"inspan.cli.{name.replace('-', '_')}")
    parser = Parser(prog=f"inspan {name}", description=_COMMANDS[name])
    command.add_arguments(parser)
    status: int = command.run(parser.parse(rest))
    return status


def _show_overview(argv: list[str]) -> NoReturn:
    parser = Parser(prog="inspan", description="A fast LLM server for the GPUs that people own.")
    parser.add_argument("--version", action="version", version=f"inspan {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv)
    parser.error(f"name a command: {', '.join(_COMMANDS)}")
