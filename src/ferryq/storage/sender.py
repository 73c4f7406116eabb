"""Which transaction a send is written in, and by which path."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from ferryq.errors import CommitUnknown, StorageError
from ferryq.model.ids import RepeatedId
from ferryq.model.rows import Draft
from ferryq.storage import sending
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.declarations import Declarations
from ferryq.storage.messages import Send
from ferryq.storage.shared_commits import SharedCommits
from ferryq.storage.spool import Spool

T = TypeVar("T")

RETRY_FOR = 30.0
FEW = 100
"""For more messages than this, COPY is worth its round trips."""


def send(access: Access, name: str, draft: Draft, tx: Any, shared: SharedCommits) -> str:
    """Send one message and give its id, also if it was dropped as a duplicate."""
    database, write = access.database, partial(_write_one, access, name, draft)
    if tx is not None or database.current_transaction():
        return in_transaction(access, tx, write)
    if carrier := access.carrier:
        if not (id := carrier.publish(name, draft)):
            id = in_transaction(access, None, write)
            carrier.committed()
        return id
    if (tx := access.ambient()) is not None:
        return in_transaction(access, tx, write)
    if not database.single_writer:
        return _alone(access, write)  # PostgreSQL itself shares a sync among those who commit.
    if shared.busy and (id := shared.send(name, draft)):
        return id
    try:
        shared.busy = True
        return _alone(access, write)
    finally:
        shared.busy = shared.writing


def send_many(access: Access, name: str, drafts: Spool, tx: Any) -> tuple[int, int]:
    """Send all of the drafts or none. Give how many were sent, and how many were duplicates."""

    def write(connection: Connection) -> tuple[int, int]:
        few = drafts.at_most(FEW)
        if few and (done := _at_once(access, connection, [(name, it) for it in few], counted=True)):
            return len(few) - done[0], done[0]
        access.catalog.flush(connection)
        total = repeats = 0
        with indivisibly(connection):
            declarations = access.catalog.current(connection)
            for chunk in drafts:
                total += len(chunk)
                repeats += _write(access, connection, declarations, name, chunk)[0]
        return total - repeats, repeats

    counts = in_transaction(access, tx, write)
    if tx is None:
        committed(access)
    return counts


def send_together(access: Access, take: Callable[[], list[Send]]) -> list[str]:
    """Commit several callers' messages at once, and give their ids.

    On SQLite they are taken once the write lock is held, so none of the callers waits for a lock.
    """

    def write(connection: Connection) -> list[str]:
        if not access.database.single_writer:
            if len(sends := take()) == 1:
                return [_write_one(access, *sends[0], connection)]
            if done := _at_once(access, connection, sends):
                return done[1]
        access.catalog.flush(connection)
        with atomically(connection):
            return [_write_one(access, name, draft, connection) for name, draft in take()]

    return _alone(access, write)


def committed(access: Access) -> None:
    """Have the broker, if there is one, take what this thread has committed."""
    if access.carrier and not access.database.current():
        access.carrier.committed()


def _write_one(access: Access, name: str, draft: Draft, connection: Connection) -> str:
    declarations = access.catalog.cached(connection)
    if not access.carrier and sending.needs_one_insert(declarations, name, draft):
        if id := sending.write_one(connection, declarations, name, draft, checked=True):
            return id
    elif done := _at_once(access, connection, [(name, draft)]):
        return done[1][0]
    with indivisibly(connection):
        repeats, id = _write(access, connection, access.catalog.current(connection), name, [draft])
    return RepeatedId(id) if repeats else id or ""


def _at_once(
    access: Access, connection: Connection, sends: list[Send], *, counted: bool = False
) -> tuple[int, list[str]] | None:
    """Send in one round trip, where the database is a server. None means that nothing was sent."""
    if access.database.single_writer:
        return None
    declarations = access.catalog.cached(connection)
    if carrier := access.carrier:  # Its sends share no commit, so these have one destination.
        name, drafts = sends[0][0], [draft for _, draft in sends]
        return carrier.write_at_once(connection, declarations, name, drafts, counted=counted)
    from ferryq.storage.postgres import send_plan

    return send_plan.send(connection, declarations, sends, counted=counted)


def _write(
    access: Access,
    connection: Connection,
    declarations: Declarations,
    name: str,
    drafts: list[Draft],
) -> tuple[int, str | None]:
    write = access.carrier.write if access.carrier else sending.write
    return write(connection, declarations, name, drafts)


def indivisibly(connection: Connection) -> AbstractContextManager[None]:
    # On PostgreSQL an error ends the whole transaction anyway, and savepoints are costly.
    needless = connection.in_transaction and not connection.database.single_writer
    return nullcontext() if needless else atomically(connection)


def in_transaction(access: Access, tx: Any, write: Callable[[Connection], T]) -> T:
    """Write in the transaction that is given or open, or else alone."""
    if current := access.database.current_transaction(tx):
        with current as connection:
            return write(connection)
    if tx is None and (tx := access.ambient()) is None:
        return _alone(access, write)
    with access.database.borrow(tx) as connection:
        return write(connection)


def _alone(access: Access, write: Callable[[Connection], T]) -> T:
    """Write on a connection of Ferryq's, and try again after a failure that may pass."""
    database, deadline = access.database, None
    while True:
        connection = database.acquire()
        try:
            return write(connection)
        except CommitUnknown:
            raise
        except StorageError as error:
            deadline = deadline or time.monotonic() + RETRY_FOR
            is_transient = not database.single_writer and connection.blame(error)
            if not is_transient or time.monotonic() > deadline:
                raise
        finally:
            database.release(connection)
