"""What every later release must keep. A line may be added to public_surface.txt, never removed."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import inspan
from inspan.cli import main
from inspan.cli.parser import Parser
from inspan.core.settings import Settings
from inspan.front.vllm_settings import RULES, VARIABLES
from inspan.server.app import create_app
from inspan.server.options import ServerOptions

ROOT = Path(__file__).parents[1]
PINNED = (ROOT / "tests" / "public_surface.txt").read_text().splitlines()
BETWEEN_OUR_PROCESSES = {"INSPAN_STACKS_FD", "INSPAN_SYS_PATH"}


def pinned(kind):
    return {line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")}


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
    app = create_app(front, ServerOptions(model_names=("m",)))
    while not hasattr(app, "routes"):
        app = app.app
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


def surface():
    return {
        *(f"command {command}" for command in main._COMMANDS),
        *(f"flag {command} {flag}" for command in main._COMMANDS for flag in flags_of(command)),
        *(f"route {route}" for route in routes()),
        *(f"variable {name}" for name in variables()),
        *(f"name {name}" for name in inspan.__all__),
    }


def test_the_surface_is_the_pinned_one():
    assert surface() == set(PINNED)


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
    assert [names for names in pinned(f"flag {command}") if named.isdisjoint(names.split())] == []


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
