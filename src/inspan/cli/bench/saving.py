"""Keeping a report in a file, with the flags of `vllm bench serve`."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from inspan.cli.client.remote_flags import bad_flag
from inspan.core.errors import bad_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--save-result", action="store_true", help="write the JSON to a file too")
    add("--append-result", action="store_true", help="add it to that file as a line")
    add("--result-dir", metavar="FOLDER", help="default: this one")
    add("--result-filename", metavar="NAME", help="default: bench-DATE-TIME.json")
    add("--metadata", nargs="+", default=[], metavar="KEY=VALUE", help="saved with the figures")


def check(args: argparse.Namespace) -> None:
    for pair in args.metadata:
        if "=" not in pair:
            raise bad_flag("--metadata", pair, "Write each as KEY=VALUE.")
    is_saved = args.save_result or args.append_result
    if not is_saved and (args.result_dir or args.result_filename or args.metadata):
        seen = "--result-dir, --result-filename and --metadata are for a report that is saved."
        raise bad_setting(seen, "Add --save-result.")


def save(args: argparse.Namespace, report: dict[str, Any]) -> None:
    if not (args.save_result or args.append_result):
        return
    date = time.strftime("%Y%m%d-%H%M%S")
    path = Path(args.result_dir or "", args.result_filename or f"bench-{date}.json")
    notes = dict(pair.split("=", 1) for pair in args.metadata)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if args.append_result else "w") as file:
            print(json.dumps({"date": date, **notes, **report}), file=file)
    except OSError as error:
        seen = f"The report cannot be saved in {path}: {error.strerror}."
        raise bad_setting(seen, "Name another --result-dir.") from None
    print(f"Saved in {path}.", file=sys.stderr)
