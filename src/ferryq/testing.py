"""An app's own tests: the real engine on a scratch database, with a clock that can be advanced."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from ferryq.app import App
from ferryq.destination import Destination
from ferryq.durations import Duration, seconds
from ferryq.errors import ConfigError, Reject, Unavailable
from ferryq.letters import Letter, letters
from ferryq.running import Worker
from ferryq.storage import moments, open_database
from ferryq.storage.browsing import Stored
from ferryq.storage.rows import COLUMNS, Row, State
from ferryq.storage.store import Store
from ferryq.worker.meter import Report

# A trigger sees every way of sending, and its copies roll back with the send.
COPIED = f"queue, state, reason, {COLUMNS}"
COPY = f"insert into sent_copies ({COPIED}) values (new.{COPIED.replace(', ', ', new.')})"
COPIES = {
    "sqlite": f"create table sent_copies (place integer primary key, {COPIED})",
    "postgres": "create table sent_copies (place bigserial, like ferryq_messages)",
}
# A worker in the test's own process cannot die before the test, however far the clock jumps.
KEEP_LEASE = "update ferryq_workers set expires_at = 1e18 where id = new.id and {pid} = '{own}'"
PID = {
    "sqlite": "cast(json_extract(details, '$.pid') as text)",
    "postgres": "cast(details as json) ->> 'pid'",
}


class Sandbox:
    """Within its `with` block, the app uses a scratch database in place of its own.

    That is a SQLite file or, given a PostgreSQL `server`'s URL, a new database there.
    """

    def __init__(self, app: App, server: str | None = None) -> None:
        self.app, self._server = app, server
        self._exits = ExitStack()
        self._store: Store | None = None

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            store = self._store = exits.enter_context(self._scratch())
            exits.callback(setattr, self, "_store", None)
            exits.callback(store.close)
            exits.enter_context(self.app.on_scratch(store))
            exits.enter_context(_watching(store))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def database(self) -> str:
        """The scratch database's path or URL, for the test's own connections."""
        return self._open.database.location

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._open.database.now(), UTC)

    def advance(self, by: Duration) -> None:
        """Move the clock of delays, retries, ttl, timers and aging. Then `drain`."""
        step = seconds(by, "by")
        self._start_timers()
        self._open.database.skew.seconds += step

    def sent(self, to: Destination | str | None = None) -> list[Letter]:
        """What has been sent and committed, in order and as it was then, even if since handled.

        A topic's message is listed once for each subscription that received it, and its
        `send_many` subscription by subscription.
        """
        name = to.name if isinstance(to, Destination) else to
        with self._open.reading() as link:
            declared = self._open.catalog.current(link)
            rows = link.rows(f"select {COPIED} from sent_copies order by place")
        return [
            letter
            for queue, state, reason, *values in rows
            if name is None or name in (queue, declared[queue].topic)
            for letter in letters(Stored(Row(*values), State(state), reason, None))
        ]

    def drain(self, *, raises: bool = True) -> Report:
        """Handle what is ready. Unless `raises` is false, a handler's error stops it and is raised.

        `Retry` and `Reject` are outcomes, not errors.
        """
        errors: list[BaseException] = []

        def on_error(error: BaseException) -> None:
            if raises and not isinstance(error, Reject):
                errors.append(error)
                worker.stop()

        worker = Worker(replace(self.app.drain_plan(1), on_error=on_error), self._open)
        report = worker.run_within_program()
        if errors:
            raise errors[0]
        return report

    @property
    def _open(self) -> Store:
        if not self._store:
            raise ConfigError("the sandbox is not open; use it in `with Sandbox(app) as sandbox:`")
        return self._store

    def _scratch(self) -> AbstractContextManager[Store]:
        if self.app.hooks.scratch:
            return self.app.hooks.scratch()
        return _new_database(self._server) if self._server else _temporary_file()

    def _start_timers(self) -> None:
        """A timer counts from when a worker first sees it, and here none may have run yet."""
        timers = [queue.timer for queue in self.app.queues.values() if queue.timer]
        now = self._open.database.now()
        for timer in timers:
            with self._open.writing() as link:
                moments.hold(link, moments.TIMER, timer.identity, timer.schedule.after(now))


@contextmanager
def _temporary_file() -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="ferryq-") as directory:
        yield Store(open_database(Path(directory, "scratch.db")))


@contextmanager
def _new_database(server: str) -> Iterator[Store]:
    checked = open_database(server)
    if checked.dialect == "sqlite":
        raise ConfigError("a sandbox's server must be a postgresql:// URL; omit it for SQLite")
    import psycopg

    name = f"ferryq_test_{os.urandom(8).hex()}"
    address, mark, query = checked.location.partition("?")
    authority = address.removeprefix("postgresql://").partition("/")[0]
    # A dbname among the parameters would win over the path.
    query = re.sub(r"\bdbname=[^&]*", f"dbname={name}", query)
    try:
        admin = psycopg.connect(checked.location, autocommit=True)
    except psycopg.Error:
        raise Unavailable(f"cannot connect to {checked.label}; check the URL and server") from None
    with closing(admin):
        admin.execute(f"create database {name}")
        try:
            yield Store(open_database(f"postgresql://{authority}/{name}{mark}{query}"))
        finally:
            admin.execute(f"drop database {name} with (force)")


@contextmanager
def _watching(store: Store) -> Iterator[None]:
    dialect = store.database.dialect
    triggers = {
        "copy_sent": ("ferryq_messages", COPY),
        "keep_lease": ("ferryq_workers", KEEP_LEASE.format(pid=PID[dialect], own=os.getpid())),
    }
    with store.writing() as link:
        link.run(COPIES[dialect])
        for name, (table, action) in triggers.items():
            trigger = f"create trigger {name} after insert on {table} for each row"
            if dialect == "sqlite":
                link.run(f"{trigger} begin {action}; end")
            else:
                link.run(
                    f"create or replace function {name}() returns trigger language plpgsql "
                    f"set search_path from current as $$ begin {action}; return null; end $$"
                )
                link.run(f"{trigger} execute function {name}()")
    try:
        yield
    finally:
        with store.writing() as link:
            for name, (table, _) in triggers.items():
                link.run(f"drop trigger {name}" + ("" if dialect == "sqlite" else f" on {table}"))
            link.run("drop table sent_copies")
