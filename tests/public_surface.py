"""The public names, as the code has them. `python -m tests.public_surface` writes them down."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import inspan
from inspan.cli import main
from inspan.cli.parser import Parser
from inspan.core.errors import Cause
from inspan.core.limits import Limits
from inspan.core.settings import Settings
from inspan.server.app import _PROTOCOLS, create_app
from inspan.server.catalog import Catalog
from inspan.server.options import ServerOptions
from inspan.vllm_settings import RULES, VARIABLES

ROOT = Path(__file__).parents[1]
LIST = Path(__file__).with_suffix(".txt")
PINNED = LIST.read_text().splitlines()
OF_A_RUNNING_SERVER = {line for line in PINNED if line.startswith(("status ", "metric "))}
BETWEEN_OUR_PROCESSES = {"INSPAN_STACKS_FD", "INSPAN_SYS_PATH"}


def pinned(kind):
    return {line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")}


def keys_in(value, path=""):
    """The path to each plain value in some JSON, such as `replicas[].state`."""
    if isinstance(value, dict):
        return {key for name, one in value.items() for key in keys_in(one, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for one in value for key in keys_in(one, f"{path}[]")}
    return {path.removeprefix(".")}


def flags_of(command):
    parser = Parser(add_help=False)
    importlib.import_module(f"inspan.cli.{command.replace('-', '_')}").add_arguments(parser)
    sorted_away = {rule.flag for rule in RULES.values()} if command == "serve" else set()
    if command == "run-batch":  # the rest are those of `serve`, or only for vLLM's sake
        return {"-i --input-file", "-o --output-file"} & {
            " ".join(action.option_strings) for action in parser._actions
        }
    spellings = [action.option_strings for action in parser._actions if action.option_strings]
    return {" ".join(names) for names in spellings if names[0] not in sorted_away}


def routes():
    resident = SimpleNamespace(front=SimpleNamespace(settings=Settings(model="m")))
    options = ServerOptions(model_names=("m",), allowed_origins=["*"])
    app = create_app(Catalog(SimpleNamespace(residents=[resident]), [options], False))
    while not hasattr(app, "routes"):
        app = getattr(app, "app", None) or inspect.getclosurevars(app).nonlocals["app"]
    return {
        f"{method} {re.sub(r'{.*?}', '{}', route.path)}"
        for route in app.routes
        for method in getattr(route, "methods", set()) - {"HEAD"}
        if not route.path.startswith(("/page/", "/docs/"))  # the pages' own parts
    }


def variables():
    sources = [path for path in (ROOT / "src").rglob("*.py") if "diagnosis" not in path.parts]
    names = {
        n for p in sources for n in re.findall(r"[\"']((?:INSPAN|VLLM)_\w+)[\"']", p.read_text())
    }
    return names - BETWEEN_OUR_PROCESSES - {rule.name for rule in VARIABLES}


def request_fields():
    """Without the routes that share another's body."""
    return {
        f"{route.path} {field}"
        for routes, _ in _PROTOCOLS
        for route in routes
        if route.body and not route.path.endswith(("/batch", "/render", "/input_tokens"))
        for field in route.body.__struct_encode_fields__
    }


def parameters(name, function):
    """Each with its place, or * for a keyword, and its default."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, one in enumerate(given):
        spelling = one.replace(annotation=one.empty)
        yield f"{name} {place if one.kind is one.POSITIONAL_OR_KEYWORD else '*'} {spelling}"


def python_api():
    """Results and errors are for reading, so how they are made is private."""
    for name in ("LLM", "SamplingParams", "StructuredOutputsParams"):
        yield from (f"parameter {one}" for one in parameters(name, getattr(inspan, name)))
    for name, method in vars(inspan.LLM).items():
        if not name.startswith("_") or name == "__enter__":
            yield f"method LLM.{name}"
            yield from (f"parameter {one}" for one in parameters(f"LLM.{name}", method))
    for kind in (inspan.RequestOutput, inspan.CompletionOutput, inspan.Logprob):
        yield from (f"attribute {kind.__name__}.{f.name}" for f in dataclasses.fields(kind))
    for error in (inspan.InspanError("", "", ""), inspan.RequestError("")):
        yield f"base {type(error).__name__} {type(error).__base__.__name__}"
        yield from (f"attribute {type(error).__name__}.{name}" for name in vars(error))


def exit_statuses():
    """Those of `main`, with a command that ends in each way."""
    endings = {
        "fine": [0],
        "fault": inspan.InspanError(Cause.PORT_IN_USE, "", ""),
        "bad-usage": inspan.InspanError(Cause.BAD_SETTING, "", ""),
        "interrupted": KeyboardInterrupt,
    }
    statuses = {}
    for name, ending in endings.items():
        with mock.patch("inspan.cli.explain.run", side_effect=ending):
            statuses[name] = main.main(["explain", "-"])
    return statuses


def surface():
    return {
        *(f"command {command}" for command in main._COMMANDS),
        *(f"flag {command} {flag}" for command in main._COMMANDS for flag in flags_of(command)),
        *(f"route {route}" for route in routes()),
        *(f"variable {name}" for name in variables()),
        *(f"name {name}" for name in inspan.__all__),
        *python_api(),
        *(f"field {field}" for field in request_fields()),
        *(f"limit {name}" for name in Limits.__struct_fields__),
        *(f"cause {cause.value}" for cause in Cause),
        *(f"exit {name} {status}" for name, status in exit_statuses().items()),
    }


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(surface() | OF_A_RUNNING_SERVER)))
