"""Bodies to bytes and back, refusing whatever is too large or JSON would silently change."""

import dataclasses
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from math import isfinite
from operator import methodcaller
from typing import Any

import msgspec

from ferryq.errors import ConfigError, InvalidMessage
from ferryq.model import limits, validation
from ferryq.model.pydantic_models import Decode as Decode
from ferryq.model.pydantic_models import model_decoder

RAW = (bytes, bytearray, memoryview)
MASKED = b'"**********"'  # Pydantic writes this in place of a secret.


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _dump_pydantic(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _dump_pydantic(model: Any) -> Any:
    dump = methodcaller("model_dump", mode="json", by_alias=True, round_trip=True)
    encoded = _encode(dumped := dump(model))
    with suppress(ValueError):
        again = model_decoder(model.__class__)(encoded)
        # Private and excluded fields may differ, as they were never meant to travel.
        if again == model or (dump(again) == dumped and MASKED not in encoded):
            return dumped
    raise TypeError(
        f"this {type(model).__name__} would not be read back as it is, because of a secret, "
        "an alias or a validator"
    )


_encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
decode: Decode = msgspec.json.Decoder().decode


def encode(
    value: Any, role: str = "the body", limit: int = limits.BODY_BYTES, *, typed: bool = False
) -> bytes:
    """Return `value` as JSON of at most `limit` bytes. `role` names it in an `InvalidMessage`."""
    try:
        if _room_after(value, limit, limits.NESTING, typed) < 0:
            raise too_large(role, None, limit)
        encoded = _encode(value)
    except InvalidMessage:
        raise
    except _NotJson as problem:
        raise InvalidMessage(f"{role} {problem}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidMessage(
            f"{role} cannot be sent as JSON ({error}); convert it to plain values first"
        ) from None
    if len(encoded) > limit:
        raise too_large(role, len(encoded), limit)
    return encoded


def encode_as(value: Any, restore: Decode | None, role: str) -> bytes:
    """Encode as `encode` does, but allow sets, bytes and other keys if `restore` gets them back."""
    try:
        return encode(value, role)
    except InvalidMessage:
        if restore:
            with suppress(ValueError):
                if restore(encoded := encode(value, role, typed=True)) == value:
                    return encoded
        raise


def raw(value: bytes | bytearray | memoryview, role: str = "the body") -> bytes:
    """Return a body that travels as it is, if it is within the limit."""
    if (size := memoryview(value).nbytes) > limits.BODY_BYTES:
        raise too_large(role, size, limits.BODY_BYTES)
    return bytes(value)


def decoder(body_type: Any, *, exact: bool = False) -> Decode:
    """Return a function that turns a stored body into a validated `body_type`."""
    if body_type is Any:
        return decode
    if body_type is bytes:
        return bytes
    try:
        return validation.decoder(body_type, exact=exact)
    except (TypeError, NameError) as error:
        raise ConfigError(f"{body_type} cannot be a body's type: {error}") from None


def too_large(role: str, size: int | None, limit: int) -> InvalidMessage:
    """Make the error for something over its limit, whose exact size may not be known."""
    allowed = f"{limit // limits.MIB} MiB" if limit >= limits.MIB else f"{limit // 1024} KiB"
    measure = "is" if size is None else f"takes {size:,} bytes,"
    return InvalidMessage(
        f"{role} {measure} over the limit of {allowed}; "
        "store the data elsewhere and send a reference to it"
    )


class _NotJson(Exception):
    """JSON would change a value. The text says how, as the rest of a sentence about the body."""


def _room_after(value: Any, room: int, levels: int, typed: bool) -> int:
    """Check a value, and subtract from `room` the least that its JSON can take.

    The walk stops once the room is negative, so an oversized value is never copied. `levels` is
    how much deeper it may nest. In a `typed` object, annotations restore sets, bytes and int keys.
    """
    children: Collection[Any]
    if (kind := type(value)) is str:
        return room - len(value)
    if kind is int:
        return room
    if kind is dict or (kind is not list and _is_mapping(value.__class__)):
        try:
            room -= len("".join(value))
        except TypeError:
            if not typed:
                key = next(key for key in value if not isinstance(key, str))
                raise _NotJson(f"has the key {key!r:.60}; JSON keys must be strings") from None
        children = value.values()
    elif kind is list:
        children = value
    elif (names := _field_names(value.__class__)) is not None:
        children, typed = [getattr(value, name, None) for name in names], True
    elif not typed and isinstance(value, (set, frozenset, *RAW)):
        raise _NotJson(f"holds a {kind.__name__}, which JSON would change; use a list or a string")
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        children = value
    else:
        return room - _least_size(value)

    if not levels:
        raise _NotJson(f"is nested more than {limits.NESTING} deep, or contains itself; flatten it")
    if (room := room - 2 * len(children)) < 0:
        return room
    # The usual values are handled in place, as a call for each would slow bulk sends.
    for child in children:
        if (kind := type(child)) is str:
            room -= len(child)
        elif kind is int or kind is bool or child is None or (kind is float and isfinite(child)):
            continue
        elif (room := _room_after(child, room, levels - 1, typed)) < 0:
            break
    return room


def _least_size(value: Any) -> int:
    if isinstance(value, float) and not isfinite(value):
        raise _NotJson(f"holds {value}, which JSON lacks; use None or a string")
    return len(value) if isinstance(value, (str, msgspec.Raw, *RAW)) else 0


@lru_cache(maxsize=1024)
def _is_mapping(kind: Any) -> bool:
    return issubclass(kind, Mapping)


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> tuple[str, ...] | None:
    """Return the attributes that travel with an object of this class, if it has fields."""
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "model_fields"):
        names = [name for name, field in kind.model_fields.items() if not field.exclude]
        return (*names, "model_extra") if kind.model_config.get("extra") == "allow" else (*names,)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None
