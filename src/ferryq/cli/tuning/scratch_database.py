"""Keeping trials away from the app's own database and broker entities."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ferryq.app import App
from ferryq.cli.scratch import scratch_queue, unique_name
from ferryq.errors import ConfigError
from ferryq.queue import Queue
from ferryq.storage import open_database
from ferryq.storage.database import Database
from ferryq.storage.database_store import DatabaseStore


class ScratchDatabase:
    """Points an app at a scratch database. What its handlers send stays there, broker or not."""

    def __init__(self, app: App, scratch: str, resets: list[str]) -> None:
        _check_separate(app.store.database, open_database(scratch))
        app.store.database.bar(
            "while tuning, no app may use the real database; "
            "create this one as App(), which then follows --scratch"
        )
        os.environ["FERRYQ_DATABASE"] = scratch  # for any App() that a handler makes
        self._resets = resets
        self._app = App(config=os.devnull)
        store = app.runtime.open_store(scratch)
        self._app.runtime.swap(store)
        app.runtime.swap(DatabaseStore(store.database) if store.carrier else store)
        if store.carrier and store.carrier.has_unrelayed():
            raise ConfigError(
                "the scratch database holds sends that a worker would relay to the real broker; "
                "copy only the schema, or drop its ferryq_ tables"
            )

    @contextmanager
    def queue(self) -> Iterator[Queue]:
        """Empty the scratch tables, and yield a queue that is removed afterwards."""
        self._reset()
        store = self._app.store
        with ExitStack() as stack:
            queue = stack.enter_context(scratch_queue(self._app, unique_name("tune")))
            if store.carrier:
                stack.callback(store.carrier.erase, queue.name)
                self._app.provision()
            yield queue

    def _reset(self) -> None:
        with self._app.transaction() as tx:
            for statement in self._resets:
                try:
                    tx.execute(statement)
                except Exception as error:
                    cause = str(error).partition("\n")[0]
                    raise ConfigError(f"--reset {statement!r:.60} failed: {cause}") from None


def _check_separate(own: Database, scratch: Database) -> None:
    if own.dialect != scratch.dialect:
        kind = "a SQLite file" if own.dialect == "sqlite" else "a postgresql:// URL"
        raise ConfigError(
            f"--scratch must be {kind}, as the app's database is: the best batch size depends on it"
        )
    if own.location == scratch.location or own.identity() == scratch.identity():
        raise ConfigError(
            f"--scratch is the app's own database, {own.label}; tuning runs your handler and "
            "commits its writes, so give it a separate copy of the schema"
        )
