"""The `tx` of one call of user code: a psycopg connection that cannot leave its transaction.

Each call gets a new object, so the driver options that it sets end with it, and one that is kept
can tell that its time has passed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import getgeneratorlocals
from typing import Any, NoReturn

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq import Format

from ferryq.storage.postgres import syntax
from ferryq.storage.postgres.cursor import Cursor, GuardedView, UnreadCursor, pipelined, text_of
from ferryq.storage.postgres.guard import WRITE
from ferryq.storage.postgres.setup import View


class Tx(GuardedView):
    """A connection in a transaction that Ferryq commits or rolls back."""

    def execute(self, query: Any, params: Any = None, **options: Any) -> psycopg.Cursor[Any]:
        """Execute a query and return a cursor to read its results."""
        if not options and type(query) is str and self._adapts_as_usual():
            found = syntax.read(query)
            if found.kind is WRITE:
                with self.lock:
                    guard = self.admit()
                    statement = (guard.adapter or self._new_adapter()).adapt(query, params)
                    answer = guard.send(statement, found, self.prepare_threshold)
                    if answer.call is None and not guard.in_own_pipeline:
                        guard.sync()
                return UnreadCursor(self, answer)
        return super().execute(query, params, **options)

    def _new_adapter(self) -> Cursor:
        self.guard.adapter = cursor = Cursor(View.of(self.guard.session.setup.attributes))
        cursor.start()
        return cursor

    def _adapts_as_usual(self) -> bool:
        unchanged = self.cursor_factory is psycopg.Cursor and "adapters" not in self.__dict__
        return unchanged and not self.guard.changed_encoding

    def cursor(self, name: str = "", **options: Any) -> Any:
        """Return a new cursor, which works for as long as this `tx` does."""
        self._check_open()
        if name or self.closed:
            self._stop_pipelining()
            named = super().cursor(name, **options)
            self.guard.undo.append(partial(self._end_batch_if_open, named))
            return named
        factory: Any = self.cursor_factory
        row_factory = options.get("row_factory") or vars(self)["row_factory"]
        with self.lock:
            # A cursor makes its own copy of the adapters, so this `tx` needs none yet.
            if borrows := self._adapts_as_usual():
                self.adapters = self.inherited_adapters
            try:
                cursor = pipelined(factory)(self, row_factory=row_factory)
            finally:
                if borrows:
                    del self.adapters
        if options.get("binary"):
            cursor.format = Format.BINARY
        return cursor

    def _end_batch_if_open(self, cursor: psycopg.Cursor[Any]) -> None:
        self.guard.altered |= not cursor.closed

    def _stop_pipelining(self) -> None:
        """Wait for the writes so far, and for each one in the rest of this call."""
        with self.lock:
            self.sync()
            self.guard.savepoints += 1

    @property
    def row_factory(self) -> Any:
        """How the rows of new cursors are formed."""
        # A cursor that is built by hand asks for this, and some refuse to run beside a pipeline.
        if self.ferryq_transaction.open and self.guard.pipelining:
            self._stop_pipelining()
        return vars(self)["row_factory"]

    @row_factory.setter
    def row_factory(self, row_factory: Any) -> None:
        vars(self)["row_factory"] = row_factory

    @property
    def closed(self) -> bool:
        """Whether the connection is lost, or this call has ended."""
        return not self.ferryq_transaction.open or super().closed

    def with_options(self, adapters: AdaptersMap, cursor_factory: Any) -> "Tx":
        """Give a second `tx` for the same call, as a framework needs for its own cursors."""
        other = Tx.of(vars(self))
        vars(other).pop("adapters", None)
        other.inherited_adapters, other.cursor_factory = adapters, cursor_factory
        if cursor_factory is psycopg.Cursor:
            other.adapters = AdaptersMap(adapters)  # which the shared cursor does not have
        return other

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Run an exchange of psycopg's own, such as COPY, once the pipeline is empty."""
        with self.lock:
            guard = self.admit()
            guard.sync()
            # Any class of cursor comes here, and its SQL is to be had only from its generator.
            if query := getgeneratorlocals(gen).get("query"):
                guard.inspect(syntax.read(text_of(query, self)))
                guard.session.pipeline.may_be_in_row_mode = True
        driver = guard.session.driver
        return guard.run_wait(driver, partial(driver.wait, gen, *args, **options))

    @contextmanager
    def transaction(self, *args: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        """Run a block in a savepoint."""
        with super().transaction(*args, **options) as savepoint:
            self.guard.savepoints += 1
            try:
                yield savepoint
            finally:
                if self.ferryq_transaction.open:
                    self.guard.savepoints -= 1

    @contextmanager
    def pipeline(self) -> Iterator[Any]:
        """Run a block whose writes are not waited for, until it ends or calls `sync()`."""
        self._check_open()
        nested, self.guard.in_own_pipeline = self.guard.in_own_pipeline, True
        try:
            yield self
        finally:
            self._check_open()
            self.guard.in_own_pipeline = nested
            self.sync()

    @property
    def info(self) -> psycopg.ConnectionInfo:
        """The connection's properties, as they are after the statements so far."""
        if self.ferryq_transaction.open and self.guard.intact():
            self.sync()
        return super().info

    def add_notice_handler(self, callback: Any) -> None:
        """Register a callable for the notices of this call."""
        self._change(super().add_notice_handler, super().remove_notice_handler, callback)

    def remove_notice_handler(self, callback: Any) -> None:
        """Unregister a callable for the rest of this call."""
        self._change(super().remove_notice_handler, super().add_notice_handler, callback)

    def add_notify_handler(self, callback: Any) -> None:
        """Register a callable for the notifications of this call."""
        self._change(super().add_notify_handler, super().remove_notify_handler, callback)

    def remove_notify_handler(self, callback: Any) -> None:
        """Unregister a callable for the rest of this call."""
        self._change(super().remove_notify_handler, super().add_notify_handler, callback)

    def _change(
        self, do: Callable[[Any], None], undo: Callable[[Any], None], callback: Any
    ) -> None:
        with self.lock:
            self._stop_pipelining()  # since a callback observes the answers
            do(callback)
            self.guard.undo.append(partial(undo, callback))

    def cancel(self) -> None:
        """Cancel the statement that is running."""
        self._check_open()
        super().cancel()

    def cancel_safe(self, **options: Any) -> None:
        """Cancel the statement that is running, without blocking signals."""
        self._check_open()
        super().cancel_safe(**options)

    def _refuse(self, what: str) -> NoReturn:
        self._check_open()
        self.guard.refuse(what)

    def commit(self) -> NoReturn:
        self._refuse("commit() is not allowed")

    def rollback(self) -> NoReturn:
        self._refuse("rollback() is not allowed")

    def close(self) -> NoReturn:
        self._refuse("close() is not allowed")

    def __enter__(self) -> NoReturn:
        self._refuse("`with tx:` would commit")
