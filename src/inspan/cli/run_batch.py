"""`inspan run-batch`: from a file of requests to a file of results."""

import argparse
import contextlib
import dataclasses
import logging
import os
from pathlib import Path

from inspan.cli import serve
from inspan.cli.serve.flags import FLAGS
from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.flags import flag_name
from inspan.front.display import tell
from inspan.server.batch.journal import Journal
from inspan.server.batch.lines import Lines

_FOR_HTTP = {
    name for name, flag in FLAGS.items() if flag.section in ("Server", "TLS", "Browsers")
} - {"served_model_name", "log_level"}
_NEEDLESS = {*_FOR_HTTP, "url", "output_tmp_dir", "shutdown_timeout", "enable_sleep_mode"}
_log = logging.getLogger("inspan")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="FILE", help="A request on each line.")
    add("-o", "--output-file", required=True, metavar="FILE", help="Gets their results, in order.")
    serve.add_arguments(parser, hidden=_NEEDLESS)
    parser.usage = "%(prog)s -i FILE -o FILE --model MODEL [flags]"
    add("--url", help=argparse.SUPPRESS)
    add("--output-tmp-dir", help=argparse.SUPPRESS)
    add("--enable-metrics", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    given = serve.read_flags(args)
    if given.pop("enable_metrics", False):
        fix = "Leave it out, or send the requests to `inspan serve`."
        raise bad_setting("--enable-metrics is not supported. A batch opens no port.", fix)
    source, output = _paths(given.pop("input_file"), given.pop("output_file"))
    serve.start_log(given)
    for name in sorted(_NEEDLESS & given.keys()):
        _log.warning("%s is not needed. A batch has only local files.", flag_name(name))
        del given[name]
    models = [
        (settings, dataclasses.replace(options, api_keys=()))
        for settings, options in serve.configure_each(given)
    ]
    if "hf_token" in given:
        os.environ["HF_TOKEN"] = given["hf_token"]
    with (
        contextlib.closing(Lines(source)) as lines,
        contextlib.closing(Journal(output, [own.model for own, _ in models])) as journal,
    ):
        from inspan.server.batch.run import Batch  # slow to import, so mistakes are found first

        batch = Batch(lines, journal)
        batch.run(models)
    tell(f"{batch.describe()} The results are in {output}.")
    if not batch.outcomes["answered"]:
        raise InspanError(Cause.REQUEST_FAILED, "Every line failed.", "See each result's `error`.")
    return 0


def _paths(source: str, target: str) -> tuple[str, Path]:
    if any(path.startswith(("http://", "https://")) for path in (source, target)):
        raise bad_setting("A batch's files must be local.", "Fetch or upload them with curl.")
    source, output = os.path.expanduser(source), Path(os.path.realpath(os.path.expanduser(target)))
    if target.startswith("/dev/std") or (os.path.exists(target) and not os.path.isfile(target)):
        raise bad_setting(f"--output-file {target} is not a plain file.", "Name one.")
    if output == Path(os.path.realpath(source)):
        raise bad_setting("The results would replace the requests.", "Name another --output-file.")
    if os.path.exists(output) and not os.access(output, os.W_OK):  # a rename would not ask
        raise bad_setting(f"--output-file {target} is read-only.", "Name another.")
    return source, output
