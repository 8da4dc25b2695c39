"""`inspan explain`: the cause of the failure in a log."""

import argparse
import zlib

from inspan.cli.findings_text import as_json, describe, quoted, wrapped
from inspan.cli.terminal import print_result
from inspan.core.errors import bad_setting
from inspan.diagnosis.logs.explain import Explanation, explain
from inspan.diagnosis.logs.first_error import FirstError
from inspan.diagnosis.logs.passages import decoded

_STDIN = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        metavar="LOG",
        help="a log or a bug report from Inspan, vLLM, SGLang, Ray, NCCL or RCCL; - reads stdin",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    """Naming a cause is this command's success, so the status is 0 whatever the log holds."""
    try:
        with open(_STDIN if args.log == "-" else args.log, "rb") as file:
            explanation = explain(decoded(file))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise bad_setting(
            f"{args.log!r} cannot be read: {reason}.",
            "Give a text file, a gzip of one, or - for standard input.",
        ) from None
    print_result(as_json(explanation) if args.json else _describe(explanation))
    return 0


def _describe(explanation: Explanation) -> str:
    error = [_describe_error(explanation.error)] if explanation.error else []
    if explanation.findings:
        first, *others = explanation.findings
        also = [f"Also: {describe(other, with_mechanism=False)}" for other in others]
        return "\n\n".join([describe(first), *error, *also])
    quotes = [quoted(quote) for quote in explanation.evidence]
    if explanation.verdict == "healthy":
        return "\n".join(["Nothing is wrong: the server started, and no fault follows.", *quotes])
    if error:
        lines = ["The cause is unknown.", *error]
    elif quotes:
        lines = ["The cause is unknown. The trouble starts here:", *quotes]
    else:
        lines = ["The cause is unknown. The log shows neither a fault nor a working server."]
    return "\n".join([*lines, wrapped(f"Next: {explanation.advice}")])


def _describe_error(error: FirstError) -> str:
    place = [
        f"line {error.line}",
        error.rank and f"rank {error.rank}",
        error.phase and f"during {error.phase}",
        error.package
        and f"raised by {error.package}" + f" in {error.function}" * bool(error.function),
    ]
    exception = ": ".join(filter(None, [error.kind, error.message]))
    return (
        f"{wrapped('First error: ' + ', '.join(filter(None, place)))}\n{wrapped(exception, '  ')}"
    )
