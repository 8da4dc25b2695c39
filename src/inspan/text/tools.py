"""The functions that a request offers the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from inspan.core.errors import RequestError

MISTRAL_ID_LENGTH = 9  # its templates refuse a call id that is not this many letters and digits


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]
    is_strict: bool
    shown: Mapping[str, Any]  # what the template gets: the caller's own keys, in their order


Tools = Mapping[str, Tool]  # by name


def function_tool(function: object, where: str) -> Tool:
    """From OpenAI's `{"name": …, "description": …, "parameters": …, "strict": …}`."""
    if not isinstance(function, Mapping):
        raise RequestError(f"`{where}` must be an object with a `name`.", where)
    given = {key: value for key, value in function.items() if value is not None}
    name, parameters = given.get("name"), given.get("parameters", {})
    if not isinstance(name, str) or not name:
        raise RequestError(f"`{where}.name` must be the function's name.", f"{where}.name")
    if not isinstance(parameters, Mapping):
        raise RequestError(f"The parameters of `{where}` must be a JSON schema.", where)
    shown = {"type": "function", "function": given}
    return Tool(name, parameters, given.get("strict") is True, shown)


def chat_tools(tools: object) -> list[Tool]:
    """From the `tools` of a chat completion."""
    if not isinstance(tools, list | tuple):
        raise RequestError("`tools` must be a list.", "tools")
    checked = []
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f'`{where}` must be an object of `type` "function".', where)
        checked.append(function_tool(tool.get("function"), f"{where}.function"))
    return checked
