"""Bodies to bytes and back, refusing whatever JSON would silently change."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from operator import methodcaller
from typing import Any

import msgspec

from ferryq import cells, limits
from ferryq.errors import InvalidMessage

Decode = Callable[[bytes], Any]
RAW = (bytes, bytearray, memoryview)
MASKED = b'"**********"'  # what pydantic writes in place of a secret
SHALLOW = 2 * limits.NESTING  # bytes, which are too few to nest past the limit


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
        again = model.model_validate_json(encoded)
        # Private and excluded fields may differ, as they were never meant to travel.
        if again == model or (dump(again) == dumped and MASKED not in encoded):
            return dumped
    raise TypeError(
        f"this {type(model).__name__} would not be read back as it is, because of a secret, "
        "an alias or a validator"
    )


def _load_model(model: Any, value: Any) -> Any:
    return model.model_validate_json(_encode(value))


_encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
decode: Decode = msgspec.json.Decoder().decode


def encode(value: Any, role: str = "the body", limit: int = limits.BODY_BYTES) -> bytes:
    """`value` as JSON."""
    try:
        encoded = _encode(value)
        if len(encoded) > limit:
            raise too_large(role, len(encoded), limit)
        # A round trip proves most values faithful far sooner than a walk would.
        if (len(encoded) > SHALLOW and _may_be_deep(encoded)) or decode(encoded) != value:
            _inspect(value, role, depth=0, typed=False)
    except InvalidMessage:
        raise
    except RecursionError:
        raise _too_deep(role) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidMessage(
            f"{role} cannot be sent as JSON ({error}); convert it to plain values first"
        ) from None
    return encoded


def raw(value: bytes | bytearray | memoryview, role: str = "the body") -> bytes:
    if (size := memoryview(value).nbytes) > limits.BODY_BYTES:
        raise too_large(role, size, limits.BODY_BYTES)
    return bytes(value)


def decoder(body_type: Any) -> Decode:
    """Turns JSON into a validated `body_type`, accepting numbers that are written as text."""
    if body_type is Any:
        return decode
    if body_type is bytes:
        return bytes
    validate: Decode
    if hasattr(body_type, "model_validate_json"):
        validate = body_type.model_validate_json
    elif hasattr(body_type, "__pydantic_validator__"):  # pydantic's kind of dataclass
        validate = body_type.__pydantic_validator__.validate_json
    else:
        validate = msgspec.json.Decoder(body_type, strict=False, dec_hook=_load_model).decode
        validate = cells.accepted_by(validate, body_type)
    return validate


def too_large(role: str, size: int, limit: int) -> InvalidMessage:
    allowed = f"{limit // limits.MIB} MiB" if limit >= limits.MIB else f"{limit // 1024} KiB"
    return InvalidMessage(
        f"{role} takes {size:,} bytes, over the limit of {allowed}; "
        "store the data elsewhere and send a reference to it"
    )


def _too_deep(role: str) -> InvalidMessage:
    return InvalidMessage(
        f"{role} is nested more than {limits.NESTING} deep, or contains itself; flatten it"
    )


def _may_be_deep(encoded: bytes) -> bool:
    return encoded.count(b"[") + encoded.count(b"{") > limits.NESTING


def _inspect(value: Any, role: str, depth: int, typed: bool) -> None:
    """Inside a `typed` object the annotations restore sets, bytes and integer keys."""
    children: Iterable[Any]
    if isinstance(value, str | int) or value is None:
        return
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidMessage(f"{role} holds {value}, which JSON lacks; use None or a string")
        return
    if not typed and isinstance(value, (set, frozenset, *RAW)):
        raise InvalidMessage(
            f"{role} holds a {type(value).__name__}, which JSON would change; "
            "use a list or a string"
        )
    if isinstance(value, Mapping):
        for key in () if typed else value:
            if not isinstance(key, str):
                raise InvalidMessage(f"{role} has the key {key!r:.60}; JSON keys must be strings")
        children = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        children = value
    elif (fields := _fields(value)) is not None:
        children, typed = fields, True
    else:
        return
    if depth >= limits.NESTING:
        raise _too_deep(role)
    for child in children:
        _inspect(child, role, depth + 1, typed)


def _fields(value: Any) -> Iterable[Any] | None:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "model_dump"):
        return [field for _, field in value]
    return None
