"""A session, or a connection, on a batch's transaction."""

import sqlite3
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection, Engine, NullPool, create_engine, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.exc import FlushError

from ferryq.errors import ConfigError
from ferryq.storage.link import ended_by_user
from ferryq.worker.handlers import Scope

ENDED = "the transaction was ended, as by rollback() or close(), or a flush's error was swallowed"
MOST_FLUSHES = 100  # as in SQLAlchemy's own commit

_connecting: ContextVar["Lent"] = ContextVar("ferryq_sqlalchemy_connection")
_every_event = attrgetter(*Session.dispatch._event_names)
_with_functions: WeakSet[Any] = WeakSet()


class Lent:
    """The batch's connection as SQLAlchemy sees it. A commit gets through, to be refused there."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.cursor = connection.cursor
        self.ended = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)

    def rollback(self) -> None:
        # Raising here would hide the error of a failed flush, which also rolls back.
        self.ended = True

    def close(self) -> None:
        self.ended = True  # as by invalidate(); the driver's connection outlives the batch

    def add_notice_handler(self, handler: object) -> None:
        """One for each batch would pile up."""

    def create_function(self, *args: Any, **options: Any) -> None:
        # Redefining a function would discard SQLite's prepared statements.
        if self.connection not in _with_functions:
            self.connection.create_function(*args, **options)


class ConnectionScope:
    """Each call of a handler gets a `tx` as good as new.

    Making one for every message would cost a third of the rate, so one that shows no change, such
    as an option or a listener, serves again.
    """

    def __init__(self, driver_connection: Any) -> None:
        self._engine = _engine(isinstance(driver_connection, sqlite3.Connection))
        self._lent = Lent(driver_connection)
        token = _connecting.set(self._lent)
        try:
            self._pooled = self._engine.raw_connection()
        finally:
            _connecting.reset(token)
        _with_functions.add(driver_connection)
        self._connect()

    def _connect(self) -> None:
        self._lent.ended = False  # an engine's first use rolls back, and so does a session's end
        self._connection = Connection(self._engine, self._pooled)
        self._connection.begin()
        self._new_connection = vars(self._connection).copy()

    def _unchanged(self) -> bool:
        return vars(self._connection) == self._new_connection

    @property
    def tx(self) -> Any:
        self._pooled.info.clear()
        if not self._unchanged():
            self._connect()
        return self._connection

    def flush(self) -> None:
        if self._lent.ended:
            raise ended_by_user(ENDED)
        while savepoint := self._connection.get_nested_transaction():
            savepoint.commit()

    def close(self, committed: bool) -> None:
        self._pooled.close()


class SessionScope(ConnectionScope):
    def __init__(self, session_class: type["BatchSession"], driver_connection: Any) -> None:
        super().__init__(driver_connection)
        self._session_class = session_class
        self._session: BatchSession | None = None

    @property
    def tx(self) -> Any:
        connection = super().tx
        if self._session is None:
            self._session = self._session_class(connection, join_transaction_mode="control_fully")
            self._transaction = self._session.get_transaction() or self._session.begin()
        self._new_session = vars(self._session).copy()
        return self._session

    def flush(self) -> None:
        """What `commit()` does, short of the database's own commit."""
        session = self._session
        assert session is not None
        self._check(session)
        while savepoint := session.get_nested_transaction():
            savepoint.commit()
        session.dispatch.before_commit(session)
        for _ in range(MOST_FLUSHES):
            session.flush()
            if not (session.new or session.dirty or session.deleted):
                break
        else:
            raise FlushError("a listener makes new changes after every flush")
        self._check(session)
        super().flush()
        if self._unchanged() and vars(session) == self._new_session and session.is_plain():
            session.expunge_all()
            self._transaction._connections.clear()  # its next statement joins anew
        else:
            self._session = None
            session.close()

    def _check(self, session: "BatchSession") -> None:
        if session.refusal:
            raise session.refusal
        if self._lent.ended or session.get_transaction() is not self._transaction:
            raise ended_by_user(ENDED)

    def close(self, committed: bool) -> None:
        try:
            if self._session is not None:
                self._session.close()
        finally:
            super().close(committed)


class BatchSession(Session):
    """Mixed into the class that a handler asks for."""

    refusal: ConfigError | None = None
    """Kept, in case the handler catches it."""

    def begin(self, nested: bool = False) -> SessionTransaction:
        transaction = super().begin(nested)
        if nested:
            self.connection()  # else the savepoint waits for a statement, and a send may come first
        return transaction

    def is_plain(self) -> bool:
        """A user's subclass or listener may keep state where no comparison would find it."""
        listeners = sum(map(len, _every_event(self.dispatch))) - 1  # one is Ferryq's
        return type(self).__bases__[-1] is Session and not listeners


def _refuse_other_binds(session: BatchSession, _: object, connection: Connection) -> None:
    """Another engine may lead to another database, so the batch's cannot stand in for it."""
    if not isinstance(connection.connection.dbapi_connection, Lent):
        session.refusal = ConfigError(
            f"{type(session).__name__} chose a bind of its own, whose writes cannot commit with "
            "the batch; annotate tx with a class that has no binds or get_bind, and open a "
            "separate session for any other database"
        )
        raise session.refusal


@cache
def scope_for(annotation: type) -> Callable[[Any], Scope]:
    """Cached, so that the handlers in one batch share a scope."""
    if issubclass(annotation, Session):
        session_class = type(annotation.__name__, (BatchSession, annotation), {})
        event.listen(session_class, "after_begin", _refuse_other_binds, insert=True)
        return partial(SessionScope, session_class)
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
