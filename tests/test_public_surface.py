"""What every later release must keep. A line may be added to public_surface.txt, never removed."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import inspan
from inspan.cli import main
from inspan.cli.parser import Parser
from inspan.core.errors import Cause
from inspan.core.limits import Limits
from inspan.core.messages import Incident
from inspan.core.settings import Settings
from inspan.front.incidents import Incidents
from inspan.server.app import _PROTOCOLS, create_app
from inspan.server.options import ServerOptions
from inspan.vllm_settings import RULES, VARIABLES
from tests.public_surface import PINNED, keys_in, pinned

ROOT = Path(__file__).parents[1]
BETWEEN_OUR_PROCESSES = {"INSPAN_STACKS_FD", "INSPAN_SYS_PATH"}


def manual(*names):
    return "\n".join((ROOT / "docs" / name).read_text() for name in names)


def first_cells(text, heading):
    """The quoted words in the first column of the tables under that heading."""
    section = re.split(r"^## ", text.split(f"\n## {heading}\n")[1], flags=re.M)[0]
    return [re.findall("`(.+?)`", cell) for cell in re.findall(r"^\| (.+?) \|", section, re.M)]


def flags_of(command):
    parser = Parser(add_help=False)
    importlib.import_module(f"inspan.cli.{command}").add_arguments(parser)
    sorted_away = {rule.flag for rule in RULES.values()} if command == "serve" else set()
    spellings = [action.option_strings for action in parser._actions if action.option_strings]
    return {" ".join(names) for names in spellings if names[0] not in sorted_away}


def routes():
    front = SimpleNamespace(settings=Settings(model="m"))
    app = create_app(front, ServerOptions(model_names=("m",), allowed_origins=["*"]), False)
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
    return {
        f"{route.path} {field}"
        for routes, _ in _PROTOCOLS
        for route in routes
        if route.body and not route.path.endswith(("/batch", "/render"))  # which share a body
        for field in route.body.__struct_encode_fields__
    }


def parameters(name, function):
    """Each with its place, or * for a keyword, and its default."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, one in enumerate(given):
        spelling = one.replace(annotation=one.empty)
        if not one.name.startswith("_"):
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


def test_the_surface_is_the_pinned_one():
    """tests/server/test_status.py asks a running server for the other two kinds."""
    assert surface() == {line for line in PINNED if not line.startswith(("status ", "metric "))}


def test_an_incident_has_the_pinned_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    incidents = Incidents(Settings(model="m"))
    incidents.record(Incident(cause="worker-died", seen="", fix=""), 0)
    keys = keys_in({"incidents": list(incidents.latest)})
    assert {key for key in pinned("status") if key.startswith("incidents")} <= keys


def test_the_manual_lists_the_keys_of_status():
    example = re.search(r"## Status\s+```json(.+?)```", manual("api.md"), re.S)[1]
    assert keys_in(json.loads(example)) == pinned("status")


def test_the_manual_lists_the_limits_and_the_causes():
    assert pinned("limit") <= set(re.findall(r"`(\w+)`", manual("limits.md")))
    assert set(re.findall(r"^### (.+)", manual("troubleshooting.md"), re.M)) == pinned("cause")


def test_the_manual_lists_the_metrics():
    named = set(re.findall(r"`([\w:]+)`", manual("metrics.md")))
    assert pinned("metric") <= named | {f"vllm:{name}" for name in named}


def test_the_manual_lists_the_parameters_and_attributes():
    named = set(re.findall(r"\w+", manual("api.md", "structured-output.md")))
    lines = pinned("parameter") | pinned("attribute")
    assert {re.search(r"(\w+)(=.*)?$", line)[1] for line in lines} <= named


def test_the_manual_lists_the_commands():
    pages = manual(*(path.name for path in (ROOT / "docs").glob("*.md")))
    assert set(re.findall(r"(?:^|`)inspan ([a-z]+)\b", pages, re.M)) == pinned("command")


def test_the_manual_lists_the_flags_of_serve():
    rows = first_cells(manual("flags.md"), "Honoured")
    listed = {row[0].split()[0] for row in rows if row}
    assert listed == {names.split()[0] for names in pinned("flag serve")}


@pytest.mark.parametrize("command", sorted(pinned("command") - {"serve"}))
def test_the_manual_has_the_flags_of_the_other_commands(command):
    page = {"doctor": "diagnosis.md", "explain": "diagnosis.md", "links": "transports.md"}
    named = set(re.findall(r"-[a-z-]+", manual(page.get(command, "clients.md"))))
    assert {name for names in pinned(f"flag {command}") for name in names.split()} <= named


def test_the_manual_has_the_request_fields():
    pages = manual("api.md", "tools.md", "structured-output.md", "recovery.md")
    named = set(re.findall(r'[`"](\w+)', pages))
    assert {field.split()[1] for field in pinned("field")} <= named


def test_the_manual_lists_the_routes():
    rows = first_cells(manual("api.md"), "Routes")
    listed = {re.sub(r"^\w+ ", "", re.sub("{.*?}", "{}", word)) for row in rows for word in row}
    assert listed - {"GET", "POST"} == {route.split()[1] for route in pinned("route")}


def test_the_manual_lists_the_variables():
    rows = first_cells(manual("flags.md"), "Variables")
    listed = {name for row in rows for name in row if name.startswith(("INSPAN_", "VLLM_"))}
    assert listed - {rule.name for rule in VARIABLES} == pinned("variable")


def test_the_manual_lists_the_python_names():
    rows = first_cells(manual("api.md"), "Python")
    assert {re.match(r"\w+", word)[0] for row in rows for word in row} == pinned("name")
