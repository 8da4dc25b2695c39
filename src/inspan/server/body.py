"""From a JSON body to a typed one, without silently ignoring any field."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from inspan.core.errors import RequestError
from inspan.core.limits import Limits, which_limit
from inspan.server.errors import HttpError

Label = Annotated[str, msgspec.Meta(max_length=1024)]  # copied into each chunk, or each choice
_VALUES_A_CONTAINER = 8
_MOST_NAMES_LOGGED = 256
_LONGEST_NAME_LOGGED = 80
_FIELD_AT_FAULT = re.compile(r"(?:`\$\.|missing required field `)([\w.]+)")
_log = logging.getLogger(__name__)
_names_logged: set[str] = set()


class Body(msgspec.Struct, kw_only=True):
    """The fields of a subclass are those that are honoured. Null means the default.

    `unsupported` names the fields that would change the result, each with the values that would
    not. `harmless` names those that cannot. Any other field is accepted, and logged once.
    """

    unsupported: ClassVar[Mapping[str, Collection[object]]] = {}
    harmless: ClassVar[Collection[str]] = ()


_Body = TypeVar("_Body", bound=Body)


def parse_body(fields: Mapping[str, Any], body_type: type[_Body]) -> _Body:
    honoured = {}
    for name, value in fields.items():
        if value is None or name in body_type.harmless:
            continue
        if name in body_type.__struct_fields__:
            # Some languages have one type of number, and write 40 as 40.0.
            honoured[name] = int(value) if type(value) is float and value.is_integer() else value
        elif name not in body_type.unsupported:
            _log_once(name[:_LONGEST_NAME_LOGGED])
        elif value not in body_type.unsupported[name]:
            raise RequestError(f"This server does not support `{name}`. Leave it out.", name)
    try:
        return msgspec.convert(honoured, body_type, str_keys=True)
    except msgspec.ValidationError as error:
        field = _FIELD_AT_FAULT.search(str(error))
        param = field[1] if field else None
        raise RequestError(f"{error!s:.300}.".replace("`$.", "`"), param) from None


def decode_body(raw: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    """Values are counted first, since each takes up to thirty times its bytes once decoded.

    Those inside strings count too: a tool call's arguments are JSON in a string.
    """
    containers = raw.count(b"[") + raw.count(b"{")
    if raw.count(b",") + containers * _VALUES_A_CONTAINER > limits.json_values:
        message = f"The body has too many commas and brackets. {which_limit('json_values')}"
        raise HttpError(413, message)
    try:
        fields = msgspec.json.decode(raw.decode("utf-8-sig"), type=dict[str, Any])
        if containers <= limits.json_depth or _is_within(fields, limits.json_depth):
            return fields
    except RecursionError:
        pass
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The body must be a JSON object in UTF-8. {error}.") from None
    depth = limits.json_depth
    raise RequestError(f"The body is nested over {depth} deep. {which_limit('json_depth')}")


def _is_within(fields: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [fields]
    for _ in range(depth):
        values = (v for one in level for v in (one.values() if type(one) is dict else one))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return True
    return False


def _log_once(name: str) -> None:
    if name not in _names_logged and len(_names_logged) < _MOST_NAMES_LOGGED:
        _names_logged.add(name)
        _log.warning("Ignoring the request field %a, which Inspan does not know.", name)
