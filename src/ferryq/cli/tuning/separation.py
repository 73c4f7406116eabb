"""Proving that a scratch database is not the app's own, without changing either."""

import os
from typing import Any

from ferryq.errors import ConfigError
from ferryq.storage.database import Database


def check_separate(own: Database, scratch: Database) -> None:
    if own.single_writer != scratch.single_writer:
        kind = "a SQLite file" if own.single_writer else "a postgresql:// URL"
        raise ConfigError(
            f"--scratch must be {kind}, as the app's database is: the best batch size depends on it"
        )
    if own.location == scratch.location or _identity(own) == _identity(scratch):
        raise ConfigError(
            f"--scratch is the app's own database, {own.label}; tuning runs your handler and "
            "commits its writes, so give it a separate copy of the schema"
        )


def _identity(database: Database) -> Any:
    """The same for every link, host name, port and pooler that leads to one database."""
    if database.single_writer:
        if not os.path.exists(database.location):
            return database.location
        file = os.stat(database.location)
        return file.st_dev, file.st_ino

    import psycopg

    from ferryq.storage.postgres.database import DEFAULTS, IDENTITY, PostgresDatabase

    assert isinstance(database, PostgresDatabase)
    try:
        timeout = DEFAULTS["connect_timeout"]
        with psycopg.connect(database.location, connect_timeout=timeout) as connection:
            return connection.execute(IDENTITY).fetchone()
    except psycopg.Error as error:
        raise database.explain(error, lost=True) from None
