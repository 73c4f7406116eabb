"""What a handler is given."""

from datetime import UTC, datetime
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from ferryq import bodies
from ferryq.storage.rows import Extras, Row

Body = TypeVar("Body")


class Handling(Protocol):
    """The batch or slot in which a message is being handled."""

    batch_id: str | None

    def checkpoint(self, row: Row, state: Any) -> Any: ...


class Message(msgspec.Struct, Generic[Body], eq=False):
    """One message. Annotate a handler with `Message[Order]` to get a validated `Order` body."""

    body: Body
    _row: Row
    _claimed: Row
    """The same row, or that of the whole session."""
    _handling: Handling

    @property
    def id(self) -> str:
        return self._row.id

    @property
    def kind(self) -> str | None:
        return self._row.kind

    @property
    def priority(self) -> int:
        return self._row.priority

    @property
    def properties(self) -> dict[str, Any]:
        return Extras.unpack(self._row.extras).properties

    @property
    def tenant(self) -> str | None:
        return self._row.tenant or None

    @property
    def order_key(self) -> str | None:
        return self._row.order_key

    @property
    def session(self) -> str | None:
        """The name of the session that the message is a part of."""
        return Extras.unpack(self._claimed.extras).session

    @property
    def attempt(self) -> int:
        """Which try this is, counting from one."""
        return self._row.attempts + 1

    @property
    def sent_at(self) -> datetime:
        return datetime.fromtimestamp(self._row.sent_at, UTC)

    @property
    def batch_id(self) -> str | None:
        """The same for all messages in one transaction. None in a plain handler."""
        return self._handling.batch_id

    @property
    def state(self) -> Any:
        """The progress last given to `checkpoint`, in this attempt or an earlier one."""
        progress = self._progress()
        return progress.get(self.id) if progress and self._claimed.parts else progress

    def checkpoint(self, state: Any = None) -> Any:
        """In a plain handler: store `state`, and pause while more urgent work needs the slot.

        An `async def` handler awaits it.
        """
        if state is not None and self._claimed.parts:
            state = (self._progress() or {}) | {self.id: state}
        return self._handling.checkpoint(self._claimed, state)

    def _progress(self) -> Any:
        """A session's row keeps that of each of its messages, by id."""
        progress = Extras.unpack(self._claimed.extras).progress
        return bodies.decode(bytes(progress)) if progress else None

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, priority={self.priority}, attempt={self.attempt})"
