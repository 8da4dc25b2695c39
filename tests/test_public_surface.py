"""The manual shows each public name, and public_surface.txt lists them."""

import json
import re

import pytest

from inspan.core.protocol.messages import Incident
from inspan.core.settings import Settings
from inspan.front.replicas.incidents import Incidents
from inspan.vllm_settings import VARIABLES
from tests.public_surface import OF_A_RUNNING_SERVER, PINNED, ROOT, keys_in, pinned, surface


def manual(*names):
    return "\n".join((ROOT / "docs" / name).read_text() for name in names)


def first_cells(page, heading):
    """The quoted words in the first column of the tables under that heading."""
    cells = re.findall(r"^\| (.+?) \|", section(f"## {heading}", page), re.M)
    return [re.findall("`(.+?)`", cell) for cell in cells]


def section(heading, page="api.md"):
    level = heading.split()[0]
    return re.split(f"\n#{{2,{len(level)}}} ", manual(page).split(f"\n{heading}\n")[1])[0]


def row(start, heading):
    (line,) = [line for line in section(heading).splitlines() if re.match(rf"\| `{start}", line)]
    return line


def quoted(*texts):
    """The names that start a piece of inline code, or stand in its parentheses."""
    prose = re.sub("```.*?```", "", "\n".join(texts), flags=re.S)
    pieces = re.findall("`([^`]+)`", prose)
    return {name for piece in pieces for name in re.findall(r"(?:^|[(,] ?)\**(\w+)", piece)}


def test_the_list_is_current():
    """tests/server/test_status.py asks a running server for the rest."""
    assert surface() | OF_A_RUNNING_SERVER == set(PINNED), "Run python -m tests.public_surface."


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


def test_each_parameter_and_attribute_is_where_its_owner_is_described():
    further = {
        "SamplingParams": section("### Sampling"),
        "StructuredOutputsParams": manual("structured-output.md"),
    }
    names = [re.match(r"(\S+) \S+ \**(\w+)", line).groups() for line in pinned("parameter")]
    names += [line.split(".") for line in pinned("attribute")]
    assert not [
        (owner, name)
        for owner, name in names
        if name not in quoted(row(f"{owner}[(`]", "## Python"), further.get(owner, ""))
    ]


def test_the_manual_lists_the_commands():
    pages = manual(*(path.name for path in (ROOT / "docs").glob("*.md")))
    assert set(re.findall(r"(?:^|`)inspan ([a-z][a-z-]*)\b", pages, re.M)) == pinned("command")


def test_the_manual_lists_the_flags_of_serve():
    rows = first_cells("flags.md", "Honoured")
    listed = {row[0].split()[0] for row in rows if row}
    assert listed == {names.split()[0] for names in pinned("flag serve")}


@pytest.mark.parametrize("command", sorted(pinned("command") - {"serve"}))
def test_the_manual_has_the_flags_of_the_other_commands(command):
    page = {"doctor": "diagnosis.md", "explain": "diagnosis.md", "links": "transports.md"}
    page["run-batch"] = "batches.md"
    named = set(re.findall(r"-[a-z-]+", manual(page.get(command, "clients.md"))))
    assert {name for names in pinned(f"flag {command}") for name in names.split()} <= named


def test_each_request_field_is_where_its_route_is_described():
    openai = [section("## Request fields"), manual("structured-output.md")]
    described = {
        "/v1/completions": openai,
        "/v1/chat/completions": openai,
        "/v1/responses": [section("## Responses")],
        "/v1/messages": [section("## Messages")],
        "/v1/messages/count_tokens": [section("## Messages")],
    }
    pooling = "/v1/embeddings /classify /score /v1/score /rerank /v1/rerank /v2/rerank"
    described |= dict.fromkeys(pooling.split(), (section("## Routes", "embeddings.md"),))
    assert not [
        (route, field)
        for route, field in map(str.split, sorted(pinned("field")))
        if field not in quoted(*described.get(route) or [row(f"POST {route}`", "## Routes")])
    ]


def test_the_manual_lists_the_routes():
    rows = first_cells("api.md", "Routes")
    listed = {re.sub(r"^\w+ ", "", re.sub("{.*?}", "{}", word)) for row in rows for word in row}
    assert listed - {"GET", "POST"} == {route.split()[1] for route in pinned("route")}


def test_the_manual_lists_the_variables():
    rows = first_cells("flags.md", "Variables")
    listed = {name for row in rows for name in row if name.startswith(("INSPAN_", "VLLM_"))}
    assert listed - {rule.name for rule in VARIABLES} == pinned("variable")


def test_the_manual_lists_the_python_names():
    rows = first_cells("api.md", "Python")
    assert {re.match(r"\w+", word)[0] for row in rows for word in row} == pinned("name")
