"""From a JSON body to a typed one, without silently ignoring any field."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from inspan.core.errors import RequestError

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


def parse_body(raw: bytes | bytearray, body_type: type[_Body]) -> _Body:
    honoured = {}
    for name, value in _json_object(raw).items():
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
        raise RequestError(f"{error}.".replace("`$.", "`"), field[1] if field else None) from None


def _json_object(raw: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body must be a JSON object. {error}.") from None


def _log_once(name: str) -> None:
    if name not in _names_logged and len(_names_logged) < _MOST_NAMES_LOGGED:
        _names_logged.add(name)
        _log.warning("Ignoring the request field %a, which Inspan does not know.", name)
