"""`tool_choice`, which chat completions write with one more level of nesting than responses."""

from collections.abc import Mapping
from typing import Any

from inspan.core.errors import RequestError
from inspan.server.chat.request import ToolChoice


def tool_choice(wanted: str | Mapping[str, Any], several: bool) -> ToolChoice:
    match wanted:
        case "none" | "auto" | "required":
            return ToolChoice(wanted, None, several)
        case {"allowed_tools": dict(allowed)}:
            return tool_choice({**allowed, "type": "allowed_tools"}, several)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, list(map(_name, tools)), several)
    return ToolChoice("required", [_name(wanted)], several=False)


def qualified_name(namespace: object, name: str) -> str:
    """How a tool in a namespace is shown to the model."""
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


def _name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
        case {"name": str(name), **rest}:
            return qualified_name(rest.get("namespace"), name)
    raise RequestError(
        '`tool_choice` must be "none", "auto", "required", a function with its `name`, or '
        "`allowed_tools` with a `mode` and `tools`.",
        "tool_choice",
    )
