"""A session, or a connection, on a batch's transaction."""

import sqlite3
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection, Engine, NullPool, create_engine, event
from sqlalchemy.orm import Session, SessionTransaction

from ferryq.errors import ConfigError
from ferryq.storage.link import ended_by_user
from ferryq.worker.handlers import Scope

_connecting: ContextVar["Lent"] = ContextVar("ferryq_sqlalchemy_connection")
_with_functions: WeakSet[Any] = WeakSet()


class Lent:
    """The batch's connection as SQLAlchemy sees it. A commit gets through, to be refused there."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.cursor = connection.cursor
        self.rolled_back = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)

    def rollback(self) -> None:
        # Raising here would hide the error of a failed flush, which also rolls back.
        self.rolled_back = True

    def close(self) -> None:
        """The connection outlives the batch."""

    def add_notice_handler(self, handler: object) -> None:
        """One for each batch would pile up."""

    def create_function(self, *args: Any, **options: Any) -> None:
        # Redefining a function would discard SQLite's prepared statements.
        if self.connection not in _with_functions:
            self.connection.create_function(*args, **options)


class ConnectionScope:
    def __init__(self, driver_connection: Any) -> None:
        self._lent = Lent(driver_connection)
        token = _connecting.set(self._lent)
        try:
            self._connection = _engine(isinstance(driver_connection, sqlite3.Connection)).connect()
        finally:
            _connecting.reset(token)
        _with_functions.add(driver_connection)
        self._lent.rolled_back = False  # an engine rolls its first connection back
        self._connection.begin()
        self.tx: Any = self._connection

    def flush(self) -> None:
        if self._lent.rolled_back:
            raise ended_by_user("rollback() or close() was called, or a flush's error swallowed")

    def close(self, committed: bool) -> None:
        self._connection.close()


class SessionScope(ConnectionScope):
    def __init__(self, session_class: type[Session], driver_connection: Any) -> None:
        super().__init__(driver_connection)
        self.tx = session_class(self._connection, join_transaction_mode="control_fully")
        self.tx.connection()
        self._autoflush = self.tx.autoflush
        event.listen(self.tx, "after_transaction_create", _start_savepoint)

    def flush(self) -> None:
        session: Session = self.tx
        super().flush()
        while nested := session.get_nested_transaction():
            nested.commit()
        session.flush()
        # The next message must read the database, as it would in a session of its own.
        session.expunge_all()
        session.info.clear()
        session.autoflush = self._autoflush

    def close(self, committed: bool) -> None:
        self.tx.close()
        super().close(committed)


def _start_savepoint(session: Session, transaction: SessionTransaction) -> None:
    """A session would wait for its own next statement, and a send could come before that."""
    if transaction.nested:
        session.connection()


@cache
def scope_for(annotation: type) -> Callable[[Any], Scope]:
    """Cached, so that the handlers in one batch share a scope."""
    if issubclass(annotation, Session):
        return partial(SessionScope, annotation)
    if issubclass(annotation, Connection):
        return ConnectionScope
    raise ConfigError(
        f"a transacted handler's tx can be a Session or a Connection, not {annotation.__name__}"
    )


@cache
def _engine(on_sqlite: bool) -> Engine:
    """One for the process, since an engine holds the cache of compiled statements."""
    options: dict[str, Any] = {"creator": lambda: _connecting.get(), "poolclass": NullPool}
    if on_sqlite:
        return create_engine("sqlite://", **options)
    return create_engine("postgresql+psycopg://", use_native_hstore=False, **options)
