"""Finding a record's field by the name that a person typed."""

from typing import Any

from ferryq.errors import InvalidMessage

MAX_LISTED = 20


class MissingField(InvalidMessage):
    pass


def same_name(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()


def field_of(body: Any, name: str) -> Any:
    """The value of a field, whatever the letter case and padding of its name."""
    if not isinstance(body, dict):
        raise InvalidMessage(f"the record has no field {name!r}: it must be an object with fields")
    if name in body:
        return body[name]
    found = [key for key in body if same_name(key, name)]
    if len(found) == 1:
        return body[found[0]]
    if found:
        raise InvalidMessage(f"{name!r} could mean {_listed(found)}: spell it as one of them")
    raise MissingField(f"the record has no field {name!r}: its fields are {_listed(list(body))}")


def _listed(names: list[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:MAX_LISTED]) or "none"
    return f"{shown} and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else shown
