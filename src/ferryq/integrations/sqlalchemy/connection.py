"""A SQLAlchemy connection on the `tx` of one call of a handler."""

import sqlite3
from collections.abc import Callable
from typing import Any, NoReturn, cast

from sqlalchemy import Connection, Engine, ExceptionContext, NullPool, create_engine, event
from sqlalchemy.util import await_only

from ferryq.errors import TransactionError
from ferryq.storage.errors import ended_by_user

ENDED = "the transaction was ended, as by rollback() or close(), or a flush's error was swallowed"
# By whether the database is SQLite, and whether the `tx` is asynchronous.
URLS = {
    (True, False): "sqlite://",
    (True, True): "sqlite+aiosqlite://",
    (False, False): "postgresql+psycopg://",
    (False, True): "postgresql+psycopg_async://",
}

# One for each dialect, since an engine holds the cache of compiled statements.
_engines: dict[str, Engine] = {}


class Checkout:
    """Stands in for the connection from a pool, which would add 12% to a message's time."""

    is_valid = True
    cursor: Callable[..., Any]

    def __init__(self, tx: Any, engine: Engine) -> None:
        self.point_at(_blocking(tx))
        if engine.dialect.is_async:
            self.driver_connection = tx
            self.dbapi_connection = _as_dbapi(tx, engine)
            self.cursor = self.dbapi_connection.cursor

    def point_at(self, tx: Any) -> None:
        """Start afresh on this call's `tx`."""
        if isinstance(tx, sqlite3.Connection):
            cast(Any, tx).set_up_once(_add_sqlite_functions)
        self.dbapi_connection = self.driver_connection = tx
        self.cursor = tx.cursor
        self.info: dict[Any, Any] = {}
        self.ended = False

    def __getattr__(self, name: str) -> Any:
        # A commit passes through here, to be refused by `tx`.
        return getattr(self.dbapi_connection, name)

    def rollback(self) -> None:
        # Raising here would hide the error of a failed flush, which also rolls back.
        self.ended = True

    def invalidate(self, *_: Any) -> None:
        self.ended = True


class HandlerConnection(Connection):
    """A connection in the batch's transaction, which works for as long as its `tx` does."""

    def __init__(self, tx: Any) -> None:
        engine = _engine_for(tx)
        self.checkout = Checkout(tx, engine)
        super().__init__(engine, cast(Any, self.checkout))
        self.begin()

    def execution_options(self, **options: Any) -> Any:
        # SQLAlchemy would ask the pool to undo this one, and it only labels an engine's log.
        options.pop("logging_token", None)
        return super().execution_options(**options)

    def close(self) -> None:
        self.checkout.ended = True

    def verify(self) -> None:
        """Raise if the handler has tried to end the transaction."""
        if self.checkout.ended:
            raise ended_by_user(ENDED)

    def finish(self) -> None:
        """Do what `commit()` does, short of the database's own commit."""
        self.verify()
        while savepoint := self.get_nested_transaction():
            savepoint.commit()


def _engine_for(tx: Any) -> Engine:
    blocking = _blocking(tx)
    on_sqlite = isinstance(blocking, sqlite3.Connection)
    url = URLS[on_sqlite, blocking is not tx]
    if url not in _engines:
        options = {} if on_sqlite else {"use_native_hstore": False}
        engine = create_engine(url, creator=_refuse_to_connect, poolclass=NullPool, **options)
        event.listen(engine, "handle_error", _raise_refusal_unwrapped)
        if engine.dialect.is_async and not on_sqlite:
            event.listen(engine, "do_execute", _pipeline_insert)
        engine.dialect.initialize(Connection(engine, cast(Any, Checkout(tx, engine))))
        _engines[url] = engine
    return _engines[url]


def _blocking(tx: Any) -> Any:
    return getattr(tx, "blocking", tx)


def _as_dbapi(tx: Any, engine: Engine) -> Any:
    """Wrap an asynchronous `tx` as `create_async_engine(async_creator=...)` would."""

    async def creator() -> Any:
        return tx

    return engine.dialect.loaded_dbapi.connect(async_creator_fn=creator)


def _add_sqlite_functions(driver: Any) -> None:
    if add_functions := create_engine("sqlite://").dialect.on_connect():
        add_functions(driver)


def _pipeline_insert(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
    """Run an insert whose answer nobody reads on `tx` itself, and tell whether this was one.

    SQLAlchemy's asynchronous cursor would wait for that answer, at a round trip for each.
    """
    if not context.isinsert or context.compiled.effective_returning:
        return False
    if context.execution_options.get("preserve_rowcount"):
        return False
    await_only(context.root_connection.checkout.driver_connection.execute(statement, parameters))
    return True


def _refuse_to_connect() -> NoReturn:
    raise ended_by_user("a handler's engine has no connection but the one in tx")


def _raise_refusal_unwrapped(context: ExceptionContext) -> None:
    if isinstance(context.original_exception, TransactionError):
        raise context.original_exception
