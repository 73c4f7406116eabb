"""Which transaction a send is written in, and by which declarations."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

from ferryq.errors import CommitUnknown, ConfigError, InvalidMessage, StorageError
from ferryq.model.rows import Draft
from ferryq.storage import sending
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.declarations import Declarations
from ferryq.storage.messages import Send
from ferryq.storage.send_plan import SendPlan, SendResult
from ferryq.storage.shared_commits import SharedCommits
from ferryq.storage.spool import Spool

T = TypeVar("T")
Runs = list[tuple[str, list[Draft]]]
"""Drafts in their order, by the queue or topic that they are sent to."""

RETRY_FOR = 30.0


def send(access: Access, name: str, draft: Draft, tx: Any, shared: SharedCommits) -> str:
    """Send one message and give its id, also if it was dropped as a duplicate."""
    database, write = access.database, partial(_write_one, access, name, draft)
    if tx is not None or database.current_transaction():
        return in_transaction(access, tx, write, checked=True)
    if carrier := access.carrier:
        if not (id := carrier.publish(name, draft)):
            id = in_transaction(access, None, write, checked=True)
            carrier.committed()
        return id
    if (tx := access.ambient()) is not None:
        return in_transaction(access, tx, write, checked=True)
    if not database.single_writer:  # PostgreSQL itself shares a sync among those who commit.
        return _alone(access, write, checked=True)
    if shared.busy and (id := shared.send(name, draft)):
        return id
    connection = database.acquire()
    try:
        shared.busy = True
        return write(connection)
    finally:
        shared.busy = shared.writing
        database.release(connection)


def send_many(access: Access, name: str, drafts: Spool, tx: Any) -> tuple[int, int]:
    """Send all of the drafts or none. Give how many were sent, and how many were duplicates."""

    def write(connection: Connection) -> tuple[int, int]:
        access.catalog.flush(connection)
        total, repeats, declarations = 0, 0, None
        # A chunk that is refused before it is sent fails no statement, so it takes a savepoint.
        with atomically(connection) if len(drafts) > 1 else nullcontext():
            for chunk in drafts:
                result = _write(access, connection, [(name, chunk)], declarations, counted=True)
                declarations = result.plan.declarations
                total += len(chunk)
                repeats += len(result.repeats())
        return total - repeats, repeats

    counts = in_transaction(access, tx, write, checked=True)
    if tx is None:
        committed(access)
    return counts


def send_together(access: Access, take: Callable[[], list[Send]]) -> list[str]:
    """Commit several callers' messages at once, and give their ids.

    On SQLite they are taken once the write lock is held, so none of the callers waits for a lock.
    """

    def write(connection: Connection) -> list[str]:
        if access.database.single_writer:
            access.catalog.flush(connection)
            with atomically(connection):
                return [_write_one(access, name, draft, connection) for name, draft in take()]
        if len(sends := take()) == 1:
            return [_write_one(access, *sends[0], connection)]
        runs = [(name, [draft for _, draft in run]) for name, run in groupby(sends, itemgetter(0))]
        return _write(access, connection, runs).ids()

    return _alone(access, write, checked=True)


def committed(access: Access) -> None:
    """Have the broker, if there is one, take what this thread has committed."""
    if access.carrier and not access.database.current():
        access.carrier.committed()


def _write_one(access: Access, name: str, draft: Draft, connection: Connection) -> str:
    declarations = access.catalog.cached(connection)
    if not access.carrier and (id := sending.insert_plain(connection, declarations, name, draft)):
        return id
    return _write(access, connection, [(name, [draft])]).ids()[0]


def _write(
    access: Access,
    connection: Connection,
    runs: Runs,
    confirmed: Declarations | None = None,
    *,
    counted: bool = False,
) -> SendResult:
    """Store drafts by the cached declarations, or by the latest if those prove to be old.

    Those that this transaction has already `confirmed` are not checked again.
    """
    database, result = access.database, None
    write = partial(sending.writer(database.dialect).write, connection, counted=counted)

    def plan_by(declarations: Declarations) -> SendPlan:
        plan = SendPlan(declarations, database.now())
        for name, drafts in runs:
            plan.add(
                name, drafts, access.carrier.pack(plan, name, drafts) if access.carrier else ()
            )
        return plan

    if confirmed:
        result = write(plan_by(confirmed), checked=False)
    else:
        cached, plan = access.catalog.cached(connection), None
        with suppress(ConfigError, InvalidMessage):  # Only the latest can refuse a message.
            plan = plan_by(cached)
        if not (plan and (result := write(plan, checked=True))):
            with indivisibly(connection):
                result = write(plan_by(access.catalog.current(connection)), checked=False)
    assert result
    if access.carrier:  # Its sends share no commit, so these have one destination.
        access.carrier.wrote(runs[0][0], result)
    return result


def indivisibly(connection: Connection) -> AbstractContextManager[None]:
    """Have a block's statements happen all or not at all."""
    # On PostgreSQL an error ends the whole transaction anyway, and savepoints are costly.
    needless = connection.in_transaction and not connection.database.single_writer
    return nullcontext() if needless else atomically(connection)


def in_transaction(
    access: Access, tx: Any, write: Callable[[Connection], T], *, checked: bool = False
) -> T:
    """Write in the transaction that is given or open, or else alone.

    A write that is `checked` finds out by itself if the database's clock must be read again.
    """
    database = access.database
    if current := database.current_transaction(tx):
        with current as connection:
            return write(connection)
    if tx is None and (tx := access.ambient()) is None:
        return _alone(access, write, checked=checked)
    writer = sending.writer(database.dialect)
    with writer.borrow(database, tx) if checked else database.borrow(tx) as connection:
        return write(connection)


def _alone(access: Access, write: Callable[[Connection], T], *, checked: bool) -> T:
    """Write on a connection of Ferryq's, and try again after a failure that may pass."""
    database, deadline = access.database, None
    while True:
        connection = (
            sending.writer(database.dialect).acquire(database) if checked else database.acquire()
        )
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
