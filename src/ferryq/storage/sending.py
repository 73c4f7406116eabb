"""Storing drafts: a plain one by a single insert, and any others by a plan."""

from contextlib import AbstractContextManager
from functools import cache, lru_cache
from importlib import import_module
from itertools import compress, repeat
from typing import Any, Protocol, cast

from ferryq.model.ids import MessageId
from ferryq.model.rows import Draft, derived_id
from ferryq.storage import routing
from ferryq.storage.connection import Connection
from ferryq.storage.database import Database
from ferryq.storage.declarations import Declarations
from ferryq.storage.notifications import Notification
from ferryq.storage.send_plan import DEAD, READY, Columns, SendPlan, SendResult, state_of

OPTIONAL = ("id", "kind", "extras", "tenant", "expires_at", "state")


class Writer(Protocol):
    """The module `writer` of either database.

    What is `checked` was worked out from cached declarations, and by a clock that may be old. It
    is stored whole, or else not at all, and None tells that either was out of date.
    """

    def acquire(self, database: Database) -> Connection:
        """Take a connection from the pool, for a send that is checked."""

    def borrow(self, database: Database, tx: Any) -> AbstractContextManager[Connection]:
        """Use the caller's connection, for a send that is checked."""

    def insert(
        self,
        connection: Connection,
        columns: tuple[str, ...],
        values: list[Any],
        revision: int,
        notification: Notification,
    ) -> int | None:
        """Store one row, checked, and give its key, or 0 on a connection that is pipelining."""

    def write(
        self, connection: Connection, plan: SendPlan, *, checked: bool, counted: bool = False
    ) -> SendResult | None:
        """Carry out a plan. A batch waits for it only if its repeats must be `counted`."""


@cache
def writer(dialect: str) -> Writer:
    """Give a database's way of storing sends."""
    # PostgreSQL's driver is optional, and slow to import.
    return cast(Writer, import_module(f"ferryq.storage.{dialect}.writer"))


def insert_plain(
    connection: Connection, declarations: Declarations, queue: str, draft: Draft
) -> MessageId | None:
    """Store a draft that is one row and no more, and give its id. None means it needs a plan."""
    is_listed = draft.order_key or draft.parts or draft.group or draft.after_group
    if draft.given_id or is_listed or declarations[queue].is_topic:
        return None
    database, id, state = connection.database, draft.id, READY
    now, priority = database.now(), routing.priority_of(declarations, queue, draft)
    if not id and connection.pipelining:  # The row's key comes too late to derive an id from.
        id = next(routing.new_ids())
    columns: tuple[str, ...] = ("body", "queue", "priority", "sent_at", "ready_at")
    values = [draft.body, queue, priority, now, now]
    is_timed = draft.delay or draft.at or draft.ttl is not None
    if id or is_timed or draft.kind or draft.extras or draft.tenant:
        state, values[-1] = state_of(draft, now), draft.ready_at(now)
        expires_at = None if draft.ttl is None else now + draft.ttl
        optional = id, draft.kind, draft.extras, draft.tenant, expires_at, state
        columns += tuple(compress(OPTIONAL, optional))
        values += filter(None, optional)
    seq = writer(database.dialect).insert(
        connection, columns, values, declarations.revision, announcement(queue, priority, state)
    )
    return None if seq is None else MessageId(id or derived_id(now, seq))


def store_drafts(
    connection: Connection, declarations: Declarations, name: str, drafts: list[Draft]
) -> None:
    """Store drafts as rows, in the open transaction and by declarations that it has read."""
    plan = SendPlan(declarations, connection.database.now())
    plan.add(name, drafts)
    writer(connection.database.dialect).write(connection, plan, checked=False)


@lru_cache(maxsize=256)
def announcement(queue: str, priority: int, state: int) -> Notification:
    """Give the notification that tells workers of a new message."""
    return Notification("waiting", queue) if state else Notification("ready", queue, priority)


def announcements(columns: Columns) -> set[Notification]:
    """Give the notifications that tell workers of these rows."""
    states = columns.get("state", repeat(READY))
    arrivals = set(zip(columns["queue"], columns["priority"], states, strict=False))
    return {announcement(*arrival) for arrival in arrivals if arrival[2] != DEAD}
