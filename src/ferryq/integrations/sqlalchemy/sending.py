"""Finding the driver's connection under a session or connection, for a send to join."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from ferryq import hooks
from ferryq.errors import ConfigError
from ferryq.integrations.sqlalchemy.handling import Lent

T = TypeVar("T")

DRIVERS = ("pysqlite", "aiosqlite", "psycopg")


def unwrap(tx: Any) -> Any:
    if _is_async(tx):
        raise hooks.needs_await(tx)
    try:
        connection = tx.connection() if isinstance(tx, Session | scoped_session) else tx
    except UnboundExecutionError:
        raise ConfigError(
            "this session has no single engine; "
            'pass tx=session.connection(bind_arguments={"mapper": YourModel})'
        ) from None
    if not isinstance(connection, Connection):
        raise ConfigError(
            f"tx must be a Session or a Connection, not a {type(tx).__name__}; "
            "use `with engine.begin() as tx:`"
        )
    if connection.dialect.driver not in DRIVERS:
        raise ConfigError(
            f"a send cannot join a transaction of the {connection.dialect.driver} driver; "
            "start the engine's URL with postgresql+psycopg://, sqlite:// or sqlite+aiosqlite://"
        )
    # Unless SQLAlchemy knows of the transaction, its commit() does nothing.
    if not connection.in_transaction():
        connection.begin()
    driver = connection.connection.driver_connection
    return driver.connection if isinstance(driver, Lent) else driver


async def join(tx: Any, write: Callable[[Any], T]) -> T:
    if _is_async(tx):
        session_or_connection = tx() if callable(tx) else tx  # an async_scoped_session is called
        return await hooks.joining(await session_or_connection.run_sync(unwrap), write)
    return await hooks.joining(unwrap(tx), write)


def _is_async(tx: Any) -> bool:
    # Importing sqlalchemy.ext.asyncio would demand greenlet of blocking programs too.
    return hasattr(tx, "stream_scalars")
