"""Plain SQL on either database, through its driver alone: a view that owes nothing to Ferryq."""

import sqlite3
from contextlib import closing

import psycopg


def is_postgres(database):
    return database.startswith("postgresql://")


def connect(database):
    """An autocommit driver connection."""
    if is_postgres(database):
        return psycopg.connect(database, autocommit=True)
    return sqlite3.connect(database, isolation_level=None, timeout=20)


def with_placeholders(database, text):
    """`text`, written with `?` placeholders, as the driver of `database` wants it."""
    return text.replace("%", "%%").replace("?", "%s") if is_postgres(database) else text


def execute(database, text, params=()):
    """Run one statement and return its rows.

    Each call has its own connection, so it is safe across threads, forks and server restarts.
    """
    with closing(connect(database)) as connection:
        cursor = connection.execute(with_placeholders(database, text), params)
        return cursor.fetchall() if cursor.description else []
