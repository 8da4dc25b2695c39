"""`inspan explain`: the cause of the failure in a log."""

import argparse
import zlib

from inspan.cli.findings_text import as_json, describe, quoted
from inspan.cli.output import print_result
from inspan.core.errors import bad_setting
from inspan.diagnosis.logs.explain import Explanation, explain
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
    if explanation.findings:
        first, *others = explanation.findings
        also = [f"Also: {describe(other, with_mechanism=False)}" for other in others]
        return "\n\n".join([describe(first), *also])
    quotes = [quoted(quote) for quote in explanation.evidence]
    if explanation.verdict == "healthy":
        return "\n".join(["Nothing is wrong: the server started, and no fault follows.", *quotes])
    if quotes:
        opening = "The cause is unknown. The trouble starts here, with no message that is known:"
    else:
        opening = "The cause is unknown. The log shows neither a fault nor a working server."
    closing = "Run again with NCCL_DEBUG=INFO, give every node's log, or run `inspan doctor` there."
    return "\n".join([opening, *quotes, closing])
