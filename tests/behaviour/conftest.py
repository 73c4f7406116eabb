"""One suite for every back end.

`@pytest.mark.needs(...)` names what a test needs and a broker may lack: cancel, reprioritize,
order_key, session, tenant or topics.
"""

import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing
from functools import partial

import pytest

import ferryq


class Ledger:
    """A table for handlers to write to, read back through a connection of its own."""

    def __init__(self, sql, on_postgres):
        self._sql = sql
        self.mark = "%s" if on_postgres else "?"
        key = "bigserial" if on_postgres else "integer"
        sql(f"create table ledger (place {key} primary key, item text unique)")

    def write(self, tx, item):
        tx.execute(f"insert into ledger (item) values ({self.mark})", [str(item)])

    @property
    def items(self):
        return [item for (item,) in self._sql("select item from ledger order by place")]

    @property
    def numbers(self):
        return list(map(int, self.items))


@pytest.fixture
def on_postgres(database):
    return database.startswith("postgresql")


@pytest.fixture
def ledger(sql, on_postgres):
    return Ledger(sql, on_postgres)


@pytest.fixture
def orders(app):
    return app.queue("orders", retry_delay=0)


@pytest.fixture
def advance(app):
    """Moves the app's clock, and so that of its workers, forward."""

    def by(seconds):
        app.store.database.skew.seconds += seconds

    return by


@pytest.fixture
def make_app():
    """What makes the suite's apps. With a broker, they also provision what they declare."""
    return ferryq.App


@pytest.fixture
def app_on(make_app):
    """Makes an app on any database, and closes it after the test."""
    with ExitStack() as stack:
        yield lambda location, **options: stack.enter_context(
            closing(make_app(location, **options))
        )


@pytest.fixture
def app(database, app_on):
    return app_on(database)


@pytest.fixture
def another_app(database, app_on):
    """Makes apps that share nothing with `app` but its database, as another process's would."""
    return partial(app_on, database)


@pytest.fixture
def spawn(database, tmp_path):
    """Starts a Python process in which `app` and `orders` are already declared."""
    processes = []

    def start(code):
        opening = "import ferryq\napp = ferryq.App()\norders = app.queue('orders')\n"
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", opening + textwrap.dedent(code)],
            cwd=tmp_path,
            env=os.environ | {"FERRYQ_DATABASE": database},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def seen():
    """The bodies that `note` was given, in order."""
    return []


@pytest.fixture
def note(seen):
    """A handler, of the plain or the transacted form."""
    return lambda message, tx=None: seen.append(message.body)


@pytest.fixture
def write(ledger):
    """A transacted handler that puts each body in the ledger."""
    return lambda message, tx: ledger.write(tx, message.body)


@pytest.fixture(params=["transacted", "handler"])
def form(request):
    """The name of a decorator: `getattr(queue, form)()`."""
    return request.param


@pytest.fixture
def stored(sql):
    """Counts the messages in the database."""
    return lambda: sql("select count(*) from ferryq_messages")[0][0]
