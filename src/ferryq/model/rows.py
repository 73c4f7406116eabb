"""A message as it is stored."""

import hashlib
import os
import re
import time
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from ferryq.errors import InvalidMessage
from ferryq.model.groups import GroupCounts
from ferryq.model.states import State

DEBOUNCED = "\x1fdebounce:"
"""A debounce key is stored as an order key that starts with this."""
TTL_TOO_SHORT = "ttl counts from the send, so it must be longer than delay, or last beyond at"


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
    """No subscription matched the message, and its normal priority was its sender's choice."""
    group: str | None = None
    awaits: str | None = None
    """The group that it was sent after, until that has finished."""
    after: GroupCounts | None = None
    """How that group finished."""

    def packed(self) -> bytes | None:
        packed = _encode(self)
        return None if packed == b"{}" else packed

    @staticmethod
    def unpack(packed: bytes | None) -> "Extras":
        return Extras() if packed is None else _decode_extras(packed)

    @staticmethod
    def salvage(packed: bytes | None) -> "Extras":
        """Unpack the extras, or give empty ones if they are damaged."""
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
    id_is_new: bool = False
    """Its id has just been generated, and so cannot be a repeat."""
    at: float | None = None
    group: str | None = None
    after_group: str | None = None

    @property
    def given_id(self) -> str | None:
        """Its id, if that may be a repeat."""
        return None if self.id_is_new else self.id

    def ready_at(self, now: float) -> float:
        """Give when it is due, if it is sent now."""
        if self.at is None:
            return now + (self.delay or 0)
        if self.ttl is not None and self.at >= now + self.ttl and self.at > now:
            raise InvalidMessage(TTL_TOO_SHORT)
        return max(now, self.at)


class Row(Struct, gc=False):
    """A stored message, or a session of several."""

    seq: int
    priority: int
    attempts: int
    crashes: int
    """How many workers died with it in hand. It is negative while a death would be its doing."""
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
    started: bool = False
    """A handler has begun it under this claim. This alone is not stored."""

    @property
    def id(self) -> str:
        return self.given_id or derived_id(self.sent_at, self.seq)

    @property
    def is_cancelled(self) -> bool:
        """Whether it was cancelled under a claim, which its worker has yet to give up."""
        return (self.claim or 0) < 0

    def members(self) -> list["Row"]:
        """Give the messages in this row: itself, or those of its session."""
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
        """Give the messages in this row, showing a damaged session as one message."""
        try:
            return self.members()
        except ValueError:
            return [self]


class Failure(Struct):
    """A claimed row that must wait for another try or, with no `delay`, become a dead letter."""

    row: Row
    charged: bool
    delay: float | None
    reason: str
    traceback: str | None = None


class Reply(Struct, gc=False):
    """The outcome that is kept of a message: what its handler returned, or why it never did."""

    token: str
    outcome: int
    value: bytes
    kept_for: float | None = None
    sent_at: float | None = None
    ended_at: float | None = None
    details: bytes | None = None

    def is_to(self, sent_at: float) -> bool:
        """Tell whether it belongs to the send of that time, which JSON may have rounded."""
        return self.sent_at is None or abs(self.sent_at - sent_at) < 1e-6


JSON_REPLY, RAW_REPLY, FAILED_REPLY = range(3)

COLUMNS = (
    "seq, priority, attempts, suspicion, sent_at, ready_at, expires_at, claim, parts, "
    "tenant, kind, id, order_key, extras, body"
)
"""The columns that hold a Row's fields, in their order. `suspicion` holds `crashes`."""

REQUEST_ID = re.compile(r"[0-9a-f]{14}r[0-9a-f]{16}")
"""The form of the ids that `as_request` generates."""
DERIVED_ID = re.compile(r"[0-9a-f]{14}-([0-9a-f]{1,15})(\.\d+)?")

_encode = msgspec.json.Encoder().encode
_decode_extras = msgspec.json.Decoder(Extras).decode
pack_parts = msgspec.msgpack.Encoder().encode
unpack_parts = msgspec.msgpack.Decoder(list[Part]).decode


def with_extras(draft: Draft, **extras: Any) -> Draft:
    """Set these extras on a draft in place, and give the draft."""
    draft.extras = msgspec.structs.replace(Extras.unpack(draft.extras), **extras).packed()
    return draft


def given_keys(stored: str | None) -> tuple[str | None, str | None]:
    """Tell a stored order key apart into the order key and the debounce key, one of them None."""
    if stored and stored.startswith(DEBOUNCED):
        return None, stored.removeprefix(DEBOUNCED)
    return stored, None


def as_request(draft: Draft, destination: str, kept_for: float | None = None) -> Draft:
    """Change `draft` in place into a request, whose id is enough to find its reply."""
    if not draft.id:
        draft.id, draft.id_is_new = f"{time.time_ns() // 1000:014x}r{os.urandom(8).hex()}", True
    return with_extras(draft, reply_to=reply_token(destination, draft.id), reply_kept_for=kept_for)


def reply_token(destination: str, id: str) -> str:
    """Give the key under which the outcome of a message is stored."""
    if DERIVED_ID.fullmatch(id):
        return f"{id} {destination}"  # These ascend, so a batch's outcomes share an index page.
    return hashlib.sha256(f"{destination}\0{id}".encode()).hexdigest()[:32]


def derived_id(sent_at: float, seq: int) -> str:
    """Give an id that needs no index: it holds its row's key, and a time to tell reuses apart."""
    return f"{int(sent_at * 1e6):014x}-{seq:x}"


def seq_in(id: str) -> int | None:
    """Give the key of the row that a derived id, or that of a session's member, points to."""
    derived = DERIVED_ID.fullmatch(id)
    return int(derived[1], 16) if derived else None


def message_count(rows: list[Row]) -> int:
    """Count the messages that the rows hold."""
    return sum([row.parts or 1 for row in rows])


class Stored(NamedTuple):
    """A row with its queue, its state, and what went wrong when it last ran."""

    queue: str
    row: Row
    state: State
    reason: str | None
    traceback: str | None


def with_parts(session: Draft, parts: list[Part]) -> Draft:
    """Give a copy of a session's draft that holds these messages."""
    return msgspec.structs.replace(
        session, body=pack_parts(parts), parts=len(parts), kind=parts[0].kind
    )
