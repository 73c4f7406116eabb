"""The undocumented parts of other libraries that Ferryq uses, as docs/contributing.md lists them.

Run this before raising an upper bound: it names what has moved.
"""

import asyncio
import inspect
import subprocess
import sys

import aiosqlite
import asyncpg
import pika
import psycopg
import sqlalchemy
from sqlalchemy.orm import Session


def missing(owner, *names):
    return [name for name in names if not hasattr(owner, name)]


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_psycopg(postgres_url):
    adapting = ("_convert_query", "_query", "_tx")
    answering = ("_reset", "_results", "_select_current_result")
    with psycopg.connect(postgres_url) as connection:
        assert missing(connection.execute("select"), *adapting, *answering) == []
        assert missing(psycopg.AsyncConnection(connection.pgconn), "lock") == []
    assert parameters(psycopg.Connection)[0] == "pgconn"


def test_sqlalchemy():
    with Session() as session:
        assert missing(session, "dispatch") == []
        assert missing(session.begin(), "_connections", "_take_snapshot") == []
    assert missing(sqlalchemy.util, "greenlet_spawn", "await_only") == []
    assert parameters(sqlalchemy.Connection)[:2] == ["engine", "connection"]


def test_aiosqlite():
    async def missing_once_open():
        async with aiosqlite.connect(":memory:") as connection:
            return missing(connection, "_conn", "_connection", "_execute", "_iter_chunk_size")

    assert asyncio.run(missing_once_open()) == []


def test_asyncpg():
    assert missing(asyncpg.pool.PoolConnectionProxy, "_con") == []


def test_pika():
    delivering = ["self", "method_frame", "header_frame", "body"]
    opening = ["self", "channel_number", "on_open_callback"]
    assert parameters(pika.channel.Channel._on_deliver) == delivering
    assert parameters(pika.SelectConnection._create_channel) == opening


DJANGO = """
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}})

from django.contrib.postgres.signals import register_type_handlers
from django.db import connection, transaction
from django.db.backends.sqlite3._functions import register
from ferryq.integrations.django.api import base

connection.connection, connection.autocommit, connection.atomic_blocks
connection.run_on_commit, connection.close_at, connection.run_and_clear_commit_hooks
transaction.atomic()._from_testcase
base.TaskResult._return_value
"""


def test_django():
    """Django's settings are global, so it gets a process of its own."""
    run = subprocess.run([sys.executable, "-c", DJANGO], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
