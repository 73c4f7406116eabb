"""A message as it is stored."""

import re
from enum import IntEnum
from typing import Any

import msgspec
from msgspec import Raw, Struct


class State(IntEnum):
    READY = 0
    RUNNING = 1
    DELAYED = 2
    BLOCKED = 3  # behind another message of its order key
    DEAD = 4


class Extras(Struct, omit_defaults=True):
    """What few messages have and no query needs."""

    properties: dict[str, Any] = {}
    raw: bool = False
    session: str | None = None
    reply_to: str | None = None
    reply_kept_for: float | None = None
    progress: Raw = Raw()
    trace: dict[str, str] = {}
    prioritized: bool = False
    """Of a message that no subscription matched: its sender chose its priority, though normal."""

    def packed(self) -> bytes | None:
        packed = _encode(self)
        return None if packed == b"{}" else packed

    @staticmethod
    def unpack(packed: bytes | None) -> "Extras":
        return Extras() if packed is None else _decode_extras(packed)

    @staticmethod
    def salvage(packed: bytes | None) -> "Extras":
        """For a row that must be settled or shown even if it is damaged."""
        try:
            return Extras.unpack(packed)
        except (ValueError, TypeError, RecursionError):
            return Extras()


class Part(Struct, array_like=True, gc=False):
    """One message of a session. A session is one row, which is why nothing can split it."""

    id: str | None
    kind: str | None
    extras: bytes | None
    body: bytes


class Draft(Struct, array_like=True, gc=False):
    """A checked message that is yet to be routed and stored."""

    body: bytes
    priority: int | None = None
    kind: str | None = None
    extras: bytes | None = None
    id: str | None = None
    delay: float | None = None
    ttl: float | None = None
    tenant: str | None = None
    order_key: str | None = None
    parts: int | None = None


class Row(Struct, gc=False):
    seq: int
    priority: int
    attempts: int
    suspicion: int
    sent_at: float
    ready_at: float
    expires_at: float | None
    claim: int
    parts: int | None
    tenant: str
    kind: str | None
    given_id: str | None
    order_key: str | None
    extras: bytes | None
    body: bytes

    @property
    def id(self) -> str:
        return self.given_id or derived_id(self.sent_at, self.seq)

    def members(self) -> list["Row"]:
        """The messages in this row: itself, or those of its session."""
        if self.parts is None:
            return [self]
        return [
            msgspec.structs.replace(
                self,
                given_id=part.id or f"{self.id}.{place}",
                kind=part.kind,
                extras=part.extras,
                body=part.body,
                parts=None,
            )
            for place, part in enumerate(unpack_parts(self.body), 1)
        ]

    def shown_members(self) -> list["Row"]:
        """The same, except that a damaged session is shown as one message."""
        try:
            return self.members()
        except ValueError:
            return [self]


class Setback(Struct):
    """A claimed row that must wait for another try or, with no `delay`, become a dead letter."""

    row: Row
    charged: bool
    delay: float | None
    reason: str
    traceback: str | None = None


class Reply(Struct):
    token: str
    outcome: int
    value: bytes
    kept_for: float | None = None


JSON_REPLY, RAW_REPLY, FAILED_REPLY = range(3)

COLUMNS = ", ".join(Row.__struct_fields__).replace("given_id", "id")

_encode = msgspec.json.Encoder().encode
_decode_extras = msgspec.json.Decoder(Extras).decode
pack_parts = msgspec.msgpack.Encoder().encode
unpack_parts = msgspec.msgpack.Decoder(list[Part]).decode


def with_extras(draft: Draft, **extras: Any) -> Draft:
    """Change `draft` in place."""
    draft.extras = msgspec.structs.replace(Extras.unpack(draft.extras), **extras).packed()
    return draft


def derived_id(sent_at: float, seq: int) -> str:
    """An id that needs no index: it holds its row's key, and the time tells reuses apart."""
    return f"{int(sent_at * 1e6):014x}-{seq:x}"


def seq_in(id: str) -> int | None:
    """The key of the row that a derived id, or that of a session's member, points to."""
    derived = re.fullmatch(r"[0-9a-f]{14}-([0-9a-f]{1,15})(\.\d+)?", id)
    return int(derived[1], 16) if derived else None


def message_count(rows: list[Row]) -> int:
    """How many messages the rows hold."""
    return sum([row.parts or 1 for row in rows])
