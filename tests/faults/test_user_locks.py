"""What a user's open transaction has locked holds up no worker, and not its own process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

import ferryq
from ferryq.model.claims import Take
from tests.support import databases
from tests.support.waiting import wait_until


class RollBackError(Exception):
    pass


@pytest.fixture
def server_app(postgres_url):
    """On SQLite an open transaction keeps out every other writer, whatever it does."""
    with closing(ferryq.App(postgres_url)) as app:
        yield app


@pytest.fixture
def source(server_app):
    with closing(server_app.store.source(lease=60)) as source:
        source.coordinator.join({})
        yield source


@contextmanager
def left_open(app, action, *, commits=True):
    """Keeps open, on another thread, a transaction that has done `action`."""
    acted, leave = threading.Event(), threading.Event()

    def transact():
        with suppress(RollBackError), app.transaction():
            action()
            acted.set()
            leave.wait(60)
            if not commits:
                raise RollBackError

    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(transact)
        try:
            wait_until(lambda: acted.is_set() or ended.done())
            yield
            assert not ended.done()
        finally:
            leave.set()
            ended.result()


@pytest.mark.parametrize(
    "verb",
    [
        lambda queue: queue.cancel("1"),
        lambda queue: queue.reprioritize("1", 5),
        lambda queue: queue.retry_dead("1"),
        lambda queue: queue.purge_dead("1"),
        lambda queue: queue.app.topic("news").unsubscribe("all"),
    ],
    ids=["cancel", "reprioritize", "retry_dead", "purge_dead", "unsubscribe"],
)
def test_a_verb_that_leaves_a_running_message_lets_it_be_settled(server_app, verb):
    queue = server_app.topic("news").subscription("all")
    started, finish = threading.Event(), threading.Event()
    queue.handler()(lambda message: started.set() or finish.wait(30))
    request = queue.request("tea", id="1")
    with server_app.worker():
        assert started.wait(30)
        with left_open(server_app, lambda: verb(queue), commits=False):
            finish.set()
            assert request.result(20) is True


def test_a_cancel_that_loses_a_race_with_a_claim_keeps_no_lock(server_app, postgres_url):
    orders, results = server_app.queue("orders"), []
    orders.send("tea", id="1")
    waiting = "select 1 from pg_stat_activity where wait_event = 'transactionid'"

    def commit_once_awaited():
        wait_until(lambda: databases.execute(postgres_url, waiting))
        claimant.commit()

    with psycopg.connect(postgres_url) as claimant, ThreadPoolExecutor(1) as thread:
        claimant.execute("update ferryq_messages set state = 1, claim = 7")
        thread.submit(commit_once_awaited)
        with left_open(server_app, lambda: results.append(orders.cancel("1"))):
            assert claimant.execute("select 1 from ferryq_messages for update nowait").fetchall()
    assert results == [False]


def test_a_locked_message_holds_up_only_its_own_key_until_the_rollback(server_app):
    orders, seen = server_app.queue("orders"), []
    orders.transacted()(lambda message, tx: seen.append(message.body))
    for id in ("a1", "a2", "b1", "b2", "b3"):
        orders.send(id, id=id, order_key=id[0])
    orders.send("plain", id="plain")
    orders.send("due", id="due", delay=0.001)
    orders.send("other")

    def cancel_some():
        assert all(map(orders.cancel, ["a1", "b2", "plain", "due"]))

    with left_open(server_app, cancel_some, commits=False):
        worker = server_app.worker().__enter__()
        wait_until(lambda: sorted(seen) == ["b1", "other"])
    try:
        wait_until(lambda: len(seen) == 8)
    finally:
        worker.__exit__(None, None, None)
    assert [id for id in seen if id[0] == "a"] == ["a1", "a2"]
    assert [id for id in seen if id[0] == "b"] == ["b1", "b2", "b3"]


def test_a_locked_due_message_does_not_keep_a_worker_spinning(server_app, source):
    orders = server_app.queue("orders")
    orders.send("tea", id="1", delay=10)
    source.database.skew.seconds += 20
    with left_open(server_app, lambda: orders.cancel("1")):
        assert source.promote("orders") is None


def test_a_line_is_claimed_only_up_to_a_locked_message(server_app, source):
    orders = server_app.queue("orders")
    for id in "1234":
        orders.send(id, id=id, order_key="key")
    source.promote("orders")
    heads = source.claim("orders", [Take(0, "", 0, 1)], None, 1, 1000, durable=True)
    with left_open(server_app, lambda: orders.reprioritize("3", 5)):
        successors = source.ready.claim_successors("orders", heads, 5, lambda _: True)
    assert [row.id for row in successors] == ["2"]


@pytest.mark.parametrize("paused", ["mail", "orders"])
def test_an_uncommitted_pause_holds_up_no_declaration(server_app, postgres_url, paused):
    with (
        closing(ferryq.App(postgres_url)) as other,
        left_open(server_app, server_app.queue(paused).pause),
    ):
        orders = other.queue("orders", priority_rules={"vip = true": "high"})
        orders.handler()(lambda message: message.priority)
        other.queue("reports").pause()
        with other.worker():
            assert orders.request("tea", properties={"vip": True}).result(20) == 10
    assert server_app.queue(paused).stats().paused
    assert server_app.queue("reports").stats().paused


def test_a_dropped_repeat_does_not_lock_its_id(server_app):
    orders = server_app.queue("orders")
    orders.send("first", id="1")
    with left_open(server_app, lambda: orders.send("repeat", id="1")):
        orders.send("another repeat", id="1")
    assert orders.stats().ready == 1


@pytest.mark.parametrize("commits", [True, False])
def test_subscriptions_can_be_replaced_within_a_transaction(app, commits):
    sales = app.topic("sales")
    for name in ("gone", "again", "kept"):
        sales.subscription(name)
    sales.send("before")

    with suppress(RollBackError), app.transaction():
        sales.unsubscribe("gone")
        sales.unsubscribe("again")
        app.queue("sales/kept").pause()
        sales.subscription("again")
        sales.subscription("new", "amount > 5")
        sales.subscription("brief")
        sales.unsubscribe("brief")
        sales.send("after", properties={"amount": 9})
        if not commits:
            raise RollBackError

    held = {
        name: [letter.body for letter in app.queue(f"sales/{name}").peek()]
        for name in sales.subscriptions()
    }
    if commits:
        assert held == {"again": ["after"], "kept": ["before", "after"], "new": ["after"]}
        assert app.queue("sales/gone").stats().ready == 0
    else:
        assert held == {"again": ["before"], "gone": ["before"], "kept": ["before"], "new": []}
    assert bool(app.queue("sales/kept").stats().paused) is commits
