"""`inspan serve`: from a command line written for vLLM to a running server."""

import argparse
import contextlib
import functools
import logging
import os
import signal
import socket
import sys
from collections.abc import Collection, Iterator
from typing import Any

from inspan.cli.parser import Parser
from inspan.cli.serve.flags import FLAGS, LOG_LEVELS, reader_of
from inspan.cli.serve.log_relay import relay_stderr
from inspan.cli.serve.models import require_distinct_names, with_models
from inspan.core.errors import bad_setting
from inspan.core.flags import checked_fields, flag_name
from inspan.core.settings import Settings, checked_settings
from inspan.server.listener import listen, listen_at_path, tls_context
from inspan.server.options import DEFAULT_HOST, DEFAULT_PORT, ServerOptions
from inspan.vllm_settings import RULES, honoured_part

_ADAPTER_UPDATES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_log = logging.getLogger("inspan")


def add_arguments(parser: argparse.ArgumentParser, hidden: Collection[str] = ()) -> None:
    parser.usage = "%(prog)s MODEL [MODEL ...] [flags]"
    parser.epilog = "Each switch has a --no- form. docs/flags.md covers vLLM's other flags."
    parser.argument_default = argparse.SUPPRESS  # so that a flag left out leaves the file's value
    parser.add_argument("model_tag", nargs="*", metavar="MODEL", help=argparse.SUPPRESS)
    section = functools.cache(parser.add_argument_group)
    for name, (title, value, meaning, short) in FLAGS.items():
        arity = "many" if value.endswith("...") else "one" if value else "switch"
        details = {"metavar": value.removesuffix("..."), "type": reader_of(name)} if value else {}
        shown = argparse.SUPPRESS if name in hidden else meaning
        _add_flag(section(title), name, short, arity, help=shown, **details)
    for rule in RULES.values():
        _add_flag(parser, rule.name, rule.short, rule.arity, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    given = read_flags(args)
    finish_log = relay_stderr()
    start_log(given)
    models = configure_each(given)
    if "hf_token" in given:
        os.environ["HF_TOKEN"] = given["hf_token"]  # not a setting, since those are saved in files
    with _listener(given) as listener:
        # Until the server takes signals over there is nothing to tidy, and a KeyboardInterrupt
        # can be swallowed by an import.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))
        from inspan.server.lifecycle import serve  # slow to import, so mistakes are found first

        serve(models, listener)
    sys.stderr.flush()
    finish_log()
    os._exit(0)  # an ordinary exit would wait for the hub client's threads to finish a download


def read_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The command line's, over those of its --config. With several, `models` has each one's."""
    typed = vars(args).copy()
    named = typed.pop("model_tag", [])
    if "model" in typed and named not in ([], [typed["model"]]):
        raise bad_setting("Both MODEL and --model are given, and they differ.", "Leave one out.")
    named = [typed.pop("model")] if "model" in typed else named
    filed: dict[str, Any] = {}
    if "config" in typed:
        from inspan.cli.serve.config_file import read_config  # most starts need no YAML

        parser = Parser(prog="inspan serve")
        add_arguments(parser)
        filed = read_config(typed["config"], parser)
    return with_models(named, typed, filed)


def configure_each(given: dict[str, Any]) -> list[tuple[Settings, ServerOptions]]:
    if "models" not in given:
        return [configure(given)]
    common = {name: value for name, value in given.items() if name != "models"}
    share = common.pop("gpu_memory_utilization", None)
    checked_fields(Settings, {"gpu_memory_utilization": share})
    with _each_line_once():
        models = [configure(common | own | {"gpu_share_of_all": share}) for own in given["models"]]
    require_distinct_names(models)
    return models


def configure(given: dict[str, Any]) -> tuple[Settings, ServerOptions]:
    given = honoured_part(given)
    settings = checked_settings({k: v for k, v in given.items() if k in Settings.__struct_fields__})
    options = {k: v for k, v in given.items() if k in ServerOptions.__dataclass_fields__}
    names = given.get("served_model_name", ())
    tls = {k.removeprefix("ssl_"): v for k, v in given.items() if k.startswith("ssl_")}
    return settings, ServerOptions(
        model_names=tuple(name for name in names if name != "*") or (settings.model,),
        takes_any_name="*" in names,
        updates_adapters=os.environ.get(_ADAPTER_UPDATES, "").strip().lower() in ("1", "true"),
        api_keys=_api_keys(given.get("api_key")),
        tls=tls_context(**tls),
        **checked_fields(ServerOptions, options),
    )


@contextlib.contextmanager
def _each_line_once() -> Iterator[None]:
    """Or a needless flag would be reported for each model."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    for handler in _log.handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in _log.handlers:
            handler.removeFilter(is_new)


def _add_flag(group: Any, name: str, short: str, arity: str, **details: Any) -> None:
    if arity == "switch":
        details["action"] = argparse.BooleanOptionalAction
    elif arity == "many":
        details |= {"nargs": "+", "action": "extend"}
    group.add_argument(*filter(None, [flag_name(name), short]), **details)


def _api_keys(given: list[str] | None) -> tuple[str, ...]:
    variable = os.environ.get("VLLM_API_KEY")
    keys = tuple(key.strip() for key in given or ([variable] if variable else []))
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise bad_setting(
            "An API key is empty, or holds a character that an HTTP header cannot carry.",
            "Set --api-key or VLLM_API_KEY to letters, digits and punctuation.",
        )
    if not keys and variable is not None:
        _log.warning("VLLM_API_KEY is empty, so the server asks for no key.")
    return keys


def start_log(given: dict[str, Any]) -> None:
    level = given.get("log_level") or os.environ.get("VLLM_LOGGING_LEVEL") or "info"
    if level.lower() not in (*LOG_LEVELS, "warn"):
        raise bad_setting(
            f"--log-level (or VLLM_LOGGING_LEVEL) cannot be {level!r}.",
            f"Use one of: {', '.join(LOG_LEVELS)}.",
        )
    _log.setLevel(level.upper())
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False


def _listener(given: dict[str, Any]) -> contextlib.AbstractContextManager[socket.socket]:
    if "uds" not in given:
        host = given.get("host") or os.environ.get("INSPAN_HOST") or DEFAULT_HOST
        return listen(host, given.get("port", DEFAULT_PORT))
    if "host" in given or "port" in given:
        _log.warning("--host and --port are not needed. --uds takes their place.")
    return listen_at_path(os.path.expanduser(given["uds"]))
