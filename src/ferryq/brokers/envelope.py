"""A message on the wire, whether Ferryq or another producer sent it."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from ferryq import limits
from ferryq.policy import priority
from ferryq.storage.rows import Extras

STAMP = "ferryq"
JSON, BYTES = "application/json", "application/octet-stream"

# A stamp that the database could not store is not Ferryq's.
Name = Annotated[str, msgspec.Meta(max_length=limits.NAME_CHARACTERS, pattern=r"^[^\x00]+$")]
Level = Annotated[int, msgspec.Meta(ge=priority.LOWEST, le=priority.HIGHEST)]
Moment = Annotated[float, msgspec.Meta(ge=0, le=2**37)]


class Envelope(msgspec.Struct, kw_only=True, omit_defaults=True):
    """`token` names one send, however often it is relayed or delivered. Times are Unix seconds."""

    token: Name
    id: Name
    sent_at: Moment
    body: bytes = b""
    is_json: bool = True
    kind: Name | None = None
    priority: Level = 0
    properties: dict[str, Any] = {}
    expires_at: float | None = None
    extras: Extras | None = None
    foreign: bool = False

    @property
    def content_type(self) -> str:
        return JSON if self.is_json else BYTES

    def stamp(self) -> str:
        """All but the body, as one header: AMQP's own types cannot hold every JSON value."""
        return msgspec.json.encode(msgspec.structs.replace(self, body=b"")).decode()


_stamps = msgspec.json.Decoder(Envelope)


def from_stamp(headers: Mapping[str, Any], body: bytes) -> Envelope | None:
    """None unless Ferryq sent the message."""
    try:
        envelope = _stamps.decode(headers[STAMP])
    except (KeyError, TypeError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    envelope.body = body
    return envelope


def from_other_producer(
    headers: Mapping[str, Any],
    body: bytes,
    *,
    token: str,
    id: str | None,
    kind: str | None,
    content_type: str | None,
    sent_at: float,
) -> Envelope:
    properties = as_json_value(headers)
    as_json = _as_json_body(body, content_type)
    return Envelope(
        token=token,
        id=id or token,
        sent_at=sent_at,
        body=body if as_json is None else as_json,
        is_json=as_json is not None,
        kind=kind or None,
        priority=priority.from_properties(properties),
        properties=properties,
        foreign=True,
    )


def as_json_value(value: Any) -> Any:
    """The clients hand over AMQP strings as bytes, beside times, decimals and UUIDs."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return {str(as_json_value(name)): as_json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_json_value(item) for item in value]
    # pika has its own subclass of int for 64-bit fields.
    return msgspec.to_builtins(value, enc_hook=int if isinstance(value, int) else str)


def scalars(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Those properties that AMQP can carry as they are, and a broker's rules can therefore see."""
    return {name: value for name, value in properties.items() if _is_scalar(value)}


def _is_scalar(value: object) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return value is None or isinstance(value, str | float)


def _as_json_body(body: bytes, content_type: str | None) -> bytes | None:
    """JSON stays as it is and text becomes a JSON string. None for anything else."""
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if media_type == BYTES:
        return None
    body = body.removeprefix(BOM_UTF8)
    # What is labelled as text stays text, even if it looks like a number.
    if not media_type.startswith("text/") or media_type.endswith("json"):
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            msgspec.json.decode(body)
            return body
    with suppress(UnicodeDecodeError):
        return msgspec.json.encode(body.decode())
    return None
