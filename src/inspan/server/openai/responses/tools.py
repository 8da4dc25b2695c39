"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from inspan.core.errors import RequestError
from inspan.server.chat.request import pass_over_hosted_tool
from inspan.server.openai.tool_choice import qualified_name
from inspan.text.content import string_field
from inspan.text.tools import Tool, function_tool

CUSTOM_INPUT = "input"  # a custom tool takes free text, which becomes this one parameter
SEARCH = "tool_search"  # a type of tool, and the name of the function that stands for it
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class Offer(NamedTuple):
    tool: Tool
    name: str  # without its namespace
    namespace: str
    kind: str  # the tool's `type`


def offers(tools: Sequence[Any], where: str = "tools", namespace: str = "") -> Iterator[Offer]:
    for index, tool in enumerate(tools):
        place = f"{where}[{index}]"
        if not isinstance(tool, Mapping):
            raise RequestError(f"`{place}` must be an object with a `type`.", place)
        kind = string_field(tool, "type", place)
        if kind == "namespace" and not namespace and isinstance(tool.get("tools"), list):
            yield from offers(tool["tools"], f"{place}.tools", string_field(tool, "name", place))
        elif kind in ("function", "custom"):
            name = string_field(tool, "name", place)
            function = {key: tool.get(key) for key in _FUNCTION_KEYS}
            function["name"] = qualified_name(namespace, name)
            if kind == "custom":
                function["parameters"] = _free_text(tool.get("format"))
            yield Offer(function_tool(function, place), name, namespace, kind)
        elif kind == SEARCH and tool.get("execution") == "client":
            function = {key: tool.get(key) for key in _FUNCTION_KEYS} | {"name": SEARCH}
            yield Offer(function_tool(function, place), SEARCH, "", kind)
        else:
            pass_over_hosted_tool(kind)


def _free_text(form: object) -> dict[str, Any]:
    text = {"type": "string"}
    if isinstance(form, Mapping) and form.get("definition"):
        text["description"] = f"Text in this {form.get('syntax')} grammar:\n{form['definition']}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
