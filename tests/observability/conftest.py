import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

import ferryq
from tests.support.pages import serving


@pytest.fixture
def advance(app):
    def by(seconds):
        app.store.database.skew.seconds += seconds

    return by


@pytest.fixture
def shop(sqlite_path):
    """An app on SQLite alone, for tests of what lies above the database."""
    with closing(ferryq.App(sqlite_path)) as app:
        yield app


@pytest.fixture
def serve():
    """Runs an ASGI app on a free loopback port, and gives its address."""
    with ExitStack() as stack:
        yield lambda site: stack.enter_context(serving(site))


@pytest.fixture
def command(sqlite_path):
    """Starts a command on the `shop` database."""

    def start(*arguments, without=(), **options):
        hide = f"import sys; sys.modules.update(dict.fromkeys({without!r}))"
        program = [sys.executable, "-c", f"{hide}; from ferryq.cli.main import main; main()"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*program, *arguments, "-d", sqlite_path], **pipes | options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def multiply(sql):
    """Stores copies of the last message, far sooner than they could be sent."""

    def by(copies):
        columns = "queue, state, priority, sent_at, ready_at, body"
        sql(
            "with recursive copies (n) as (select 1 union all select n + 1 from copies where n < ?)"
            f" insert into ferryq_messages ({columns}) select {columns} from copies,"
            " (select * from ferryq_messages order by seq desc limit 1) as last",
            [copies],
        )

    return by
