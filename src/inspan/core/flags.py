"""A flag is declared once, as a field with a type, a default and a `Flag`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from inspan.core.errors import bad_setting

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class Flag(NamedTuple):
    """With no `value` it is a switch, and with one that ends in `...` it takes several.

    The help gains the field's choices and default.
    """

    section: str
    value: str
    help: str
    short: str = ""


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def flags_of(defaults: object) -> Iterator[tuple[str, Flag]]:
    """Each field's name, and its flag with the whole help."""
    for name, kind in get_type_hints(type(defaults), include_extras=True).items():
        for flag in (note for note in get_args(kind) if isinstance(note, Flag)):
            text, value = flag.help, getattr(defaults, name)
            if allowed := _choices(kind):
                text += f" One of {allowed}."
            if value and isinstance(value, str | int | float):
                text += " On by default." if value is True else f" Default: {value}."
            yield name, flag._replace(help=text)


def checked_fields(fields: type, values: dict[str, Any]) -> dict[str, Any]:
    kinds, checked = get_type_hints(fields, include_extras=True), {}
    for name, value in values.items():
        try:
            checked[name] = msgspec.convert(value, kinds[name])
        except msgspec.ValidationError as error:
            allowed = _choices(kinds[name])
            raise bad_setting(
                f"{flag_name(name)} cannot be {value!r}.",
                f"Use one of: {allowed}." if allowed else f"{error}.",
            ) from None
    return checked


def _choices(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(map(str, sorted(get_args(kind))))
    return "" if get_origin(kind) is dict else "".join(map(_choices, get_args(kind)))
