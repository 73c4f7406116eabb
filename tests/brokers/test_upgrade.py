"""The first release's outbox and receipts open whole, and its processes can do them no harm."""

import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

import ferryq
from ferryq.brokers import outbox
from ferryq.brokers.layout import QueueLayout
from tests.brokers.helpers import PatientApp, envelope
from tests.fixtures import version_1
from tests.support import released
from tests.support.waiting import wait_until

UPGRADE = "upgrade Ferryq"
OLD_APP = """
import logging, os, sys, ferryq
logging.basicConfig()
app = ferryq.App()
orders = app.queue("orders")

def record(message, tx):
    tx.execute(f"insert into sales values ('{message.body}')")
"""


@pytest.fixture
def broker_kind():
    return "servicebus"


@pytest.fixture
def app(database, broker_setting):
    """It migrates the database when it is first used."""
    with closing(PatientApp(database, broker=broker_setting)) as app:
        yield app


@pytest.fixture
def sales(sql):
    sql("create table sales (item text)")  # It has no key, so that a doubled write shows.
    return lambda: sorted(item for (item,) in sql("select item from sales"))


@pytest.fixture
def old_process(database, broker_setting, tmp_path):
    """Starts the first release. What a process writes to stderr is in its `log` file."""
    processes = []

    def start(code, broker=broker_setting):
        settings = {"FERRYQ_DATABASE": database, "FERRYQ_BROKER": broker}
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", OLD_APP + textwrap.dedent(code)],
                cwd=tmp_path,
                env=released.environment() | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        process.log = log
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def record(message, tx):
    tx.execute(f"insert into sales values ('{message.body}')")


def drain(app, *queues):
    """It also takes over what an old relay had leased, and what an old worker had claimed."""
    for queue in queues:
        queue.transacted()(record)
    app.store.database.skew.seconds += 10 * outbox.LEASE
    app.drain()


def test_the_fixtures_outbox_and_receipts_open_whole(app, database, sql, broker):
    version_1.restore(database)
    pending = [
        envelope("first", kind="letter", properties={"to": "Åsa"}),
        envelope(b"\0second\xff"),
        envelope("urgent", priority=10),
    ]
    for seq, sent in enumerate(pending, 1000):
        sql(
            "insert into ferryq_messages (seq, queue, tenant, sent_at, ready_at, priority, extras, "
            "body) values (?, 'ferryq:outbox', 'mail', ?, 0, ?, ?, ?)",
            [seq, sent.sent_at, sent.priority, sent.stamp().encode(), sent.body],
        )
    handled = [envelope("handled", token=token) for token in ("0f" * 16, "0f" * 32, "not hex")]
    for sent in handled:
        sql("insert into ferryq_ids values ('receipt:mail', ?, 9e9)", [sent.token])
    sql("insert into ferryq_ids values ('receipt:orders', ?, 9e9)", [pending[0].token])

    mail, seen = app.queue("mail"), []
    mail.transacted()(lambda message, tx: seen.append(message))
    app.provision()
    assert mail.stats().ready == 3
    broker.publish(QueueLayout("mail"), handled)
    with app.transaction() as tx:
        mail.send("new", tx=tx)
    app.drain()

    assert [message.body for message in seen] == ["urgent", "first", b"\0second\xff", "new"]
    assert (seen[1].id, seen[1].kind) == (pending[0].id, "letter")
    assert seen[1].properties == {"to": "Åsa"}


def test_what_the_first_release_left_is_handled_once(
    app, old_process, sales, servicebus, broker_setting, broker_proxy
):
    until_it_is_killed = """
        app.provision()
        orders.send("committed but not settled")
        orders.transacted()(lambda message, tx: (record(message, tx), input("handling\\n")))
        app.worker().run()
    """
    worker = old_process(until_it_is_killed, broker_proxy.in_front_of(broker_setting))
    assert worker.stdout.readline(), worker.log.read_text()
    broker_proxy.go_silent()
    print(file=worker.stdin, flush=True)
    assert wait_until(sales) == ["committed but not settled"]
    worker.kill()
    worker.wait()

    # A send on the caller's own connection is left for a worker to relay.
    sender = old_process("""
        import psycopg, sqlite3
        news = app.topic("news")
        news.subscription("eu", "region = 'eu'")
        news.subscription("us", "region = 'us'")
        app.provision()
        database = os.environ["FERRYQ_DATABASE"]
        with (psycopg if "://" in database else sqlite3).connect(database) as own:
            orders.send("in the outbox", tx=own)
            news.send("for a subscription", properties={"region": "eu"}, tx=own)
    """)
    assert sender.wait(60) == 0, sender.log.read_text()
    assert (servicebus.depth("orders"), servicebus.depth("news/eu")) == (1, 0)
    news = app.topic("news")
    drain(app, app.queue("orders"), news.subscription("eu"), news.subscription("us"))
    assert sales() == ["committed but not settled", "for a subscription", "in the outbox"]


def test_processes_that_run_through_the_migration_lose_and_double_nothing(app, old_process, sales):
    worker = old_process("""
        orders.transacted(batch=5)(record)
        app.provision()
        print("provisioned")
        app.worker().run()
    """)
    assert worker.stdout.readline()
    sender = old_process("""
        import itertools, time
        for n in itertools.count():
            orders.send(f"direct {n}")
            print(f"direct {n}")
            orders.send(f"relayed {n}", id=str(n))
            print(f"relayed {n}")
            time.sleep(0.01)
    """)
    wait_until(lambda: len(sales()) >= 20, timeout=60)
    orders = app.queue("orders")
    orders.send("new")

    accepted = sender.communicate(timeout=60)[0].splitlines()
    assert UPGRADE in sender.log.read_text().splitlines()[-1]
    wait_until(lambda: UPGRADE in worker.log.read_text())
    worker.terminate()
    worker.wait(60)
    drain(app, orders)
    assert sales() == sorted([*accepted, "new"])


def test_an_old_worker_commits_nothing_after_the_migration(app, old_process, sales, broker):
    worker = old_process("""
        orders.transacted()(record)
        app.provision()
        with app.worker():
            print("running")
            input()
    """)
    assert worker.stdout.readline()
    orders, sent = app.queue("orders"), envelope("tea")
    app.provision()
    broker.publish(QueueLayout("orders"), [sent])
    wait_until(lambda: UPGRADE in worker.log.read_text())
    assert sales() == []
    worker.communicate("\n", timeout=60)

    broker.publish(QueueLayout("orders"), [sent])
    drain(app, orders)
    assert sales() == ["tea"]


def test_an_old_drain_ends_with_the_reason(app, old_process, sales):
    old = old_process("""
        @orders.handler()
        def wait_for_the_migration(message):
            print("running")
            input()
            app.queue("sales").send(1)

        app.queue("sales").transacted()(record)
        app.provision()
        orders.send(1)
        app.drain()
    """)
    assert old.stdout.readline()
    app.store.declarations()
    old.communicate("\n", timeout=60)
    assert UPGRADE in old.log.read_text().splitlines()[-1]
    assert sales() == []


def test_a_queue_may_be_named_like_the_first_releases_receipts(database, sql):
    version_1.restore(database)
    sql("insert into ferryq_ids values ('receipt:mail', 'before', 9e9)")
    with closing(ferryq.App(database)) as app:
        queue = app.queue("receipt:mail")
        for id in ("before", "after", "after"):
            queue.send(id, id=id)
        assert [letter.body for letter in queue.peek()] == ["after"]
