"""Storing drafts: a plain one by a single insert, and any others by a plan."""

from contextlib import AbstractContextManager
from functools import cache, lru_cache
from importlib import import_module
from itertools import repeat
from operator import attrgetter
from typing import Any, Protocol, cast

from ferryq.model.rows import Draft
from ferryq.storage import routing
from ferryq.storage.connection import Connection
from ferryq.storage.database import Database
from ferryq.storage.declarations import Declarations
from ferryq.storage.notifications import Notification
from ferryq.storage.send_plan import DEAD, READY, Columns, Outcome, Plan, state_of

STORED = ("kind", "extras", "id", "tenant")
_options = attrgetter(*STORED, "delay", "at", "ttl")
NO_OPTIONS = _options(Draft(b""))


class Writer(Protocol):
    """The module `sending` of either database.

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
        values: dict[str, Any],
        revision: int,
        notification: Notification,
    ) -> str | None:
        """Store one row, checked, and give its id."""

    def write(
        self, connection: Connection, plan: Plan, *, checked: bool, counted: bool = False
    ) -> Outcome | None:
        """Carry out a plan. A batch waits for it only if its repeats must be `counted`."""


@cache
def writer(dialect: str) -> Writer:
    """Give a database's way of storing sends."""
    # PostgreSQL's driver is optional, and slow to import.
    return cast(Writer, import_module(f"ferryq.storage.{dialect}.sending"))


def insert_plain(
    connection: Connection, declarations: Declarations, queue: str, draft: Draft
) -> str | None:
    """Store a draft that is one row and no more, and give its id. None means it needs a plan."""
    may_repeat = draft.id and not draft.id_is_new
    is_listed = draft.order_key or draft.parts or draft.group or draft.after_group
    if may_repeat or is_listed or declarations[queue].is_topic:
        return None
    database, state = connection.database, READY
    now, priority = database.now(), routing.priority_of(declarations, queue, draft)
    values = {
        "queue": queue,
        "priority": priority,
        "sent_at": now,
        "ready_at": now,
        "body": draft.body,
    }
    if (options := _options(draft)) != NO_OPTIONS:
        values |= {name: it for name, it in zip(STORED, options, strict=False) if it is not None}
        if draft.ttl is not None:
            values["expires_at"] = now + draft.ttl
        if state := state_of(draft, now):
            values |= {"state": state, "ready_at": draft.ready_at(now)}
    notification = announcement(queue, priority, state)
    return writer(database.dialect).insert(connection, values, declarations.revision, notification)


def write(
    connection: Connection, declarations: Declarations, name: str, drafts: list[Draft]
) -> None:
    """Store drafts as rows, in the open transaction and by declarations that it has read."""
    plan = Plan(declarations, connection.database.now())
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
