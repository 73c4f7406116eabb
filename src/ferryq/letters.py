"""Stored messages, as `peek` and `dead_letters` show them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ferryq import bodies
from ferryq.storage.browsing import Stored
from ferryq.storage.rows import Extras, Row, State


@dataclass(frozen=True)
class Letter:
    id: str
    state: str
    """One of ready, delayed, blocked (behind its order key), running and dead."""
    body: Any = field(repr=False)
    priority: int
    kind: str | None
    properties: dict[str, Any] = field(repr=False)
    tenant: str | None
    order_key: str | None
    session: str | None
    attempt: int
    """How many attempts it has used."""
    sent_at: datetime
    since: datetime
    """When it became ready or dead, or when its delay ends."""
    reason: str | None
    traceback: str | None = field(repr=False)


def letters(stored: Stored) -> Iterator[Letter]:
    """One for a message, or one for each message of a session."""
    row = stored.row
    for member in row.shown_members():
        extras = Extras.salvage(member.extras)
        yield Letter(
            id=member.id,
            state=State(stored.state).name.lower(),
            body=member.body if extras.raw else _body(member),
            priority=row.priority,
            kind=member.kind,
            properties=extras.properties,
            tenant=row.tenant or None,
            order_key=row.order_key,
            session=Extras.salvage(row.extras).session,
            attempt=row.attempts,
            sent_at=datetime.fromtimestamp(row.sent_at, UTC),
            since=datetime.fromtimestamp(row.ready_at, UTC),
            reason=stored.reason,
            traceback=stored.traceback,
        )


def _body(row: Row) -> Any:
    """A damaged body is shown as the bytes that it is."""
    try:
        return bodies.decode(row.body)
    except (ValueError, RecursionError):
        return row.body
