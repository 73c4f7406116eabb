"""The batching rules of docs/batching.md, each by its number, on real workers."""

import os
import threading
import time
from collections import Counter
from itertools import groupby

import pytest

import ferryq
from tests.support.waiting import wait_until


class Watch:
    """Notes every run of a handler, committed or not."""

    def __init__(self):
        self.runs = []

    def __call__(self, message):
        self.runs.append((message.batch_id, message.body, message.attempt))

    @property
    def batches(self):
        return [[body for _, body, _ in runs] for _, runs in groupby(self.runs, lambda r: r[0])]

    @property
    def sizes(self):
        return list(map(len, self.batches))

    def charged(self):
        return {body for _, body, attempt in self.runs if attempt > 1}


@pytest.fixture
def watch():
    return Watch()


@pytest.fixture
def record(watch, ledger):
    def handler(message, tx):
        watch(message)
        ledger.write(tx, message.body)

    return handler


def failing_once(record, *bodies, error=ValueError):
    pending = set(bodies)

    def handler(message, tx):
        record(message, tx)
        if message.body in pending:
            pending.remove(message.body)
            raise error

    return handler


def test_rule_1_only_transacted_messages_share_a_transaction(app, orders, record, watch):
    orders.transacted("write")(record)
    orders.handler("mail")(watch)
    for n, kind in enumerate(["write", "write", "mail", "mail", "write"]):
        orders.send(n, kind=kind)
    report = app.drain()
    assert watch.batches == [[0, 1], [2, 3], [4]]
    assert [batch is None for batch, _, _ in watch.runs] == [False, False, True, True, False]
    assert (report.handled, report.commits) == (5, 2)


def test_rule_2_a_batch_commits_when_full_or_when_nothing_more_is_ready(app, orders, record, watch):
    orders.transacted(batch=20)(record)
    orders.send_many(range(50))
    assert str(app.drain()) == "50 handled, 0 failed, 3 commits"
    assert watch.sizes == [20, 20, 10]


def test_rule_2_a_batch_never_waits_to_fill(app, orders, record, ledger):
    orders.transacted(batch=1000, timeout=600)(record)
    with app.worker():
        orders.send(1)
        wait_until(lambda: ledger.numbers == [1])


def test_rule_2_a_batch_commits_at_80_percent_of_its_timeout(app, orders, record, watch):
    @orders.transacted(timeout=2)
    def slow_second(message, tx):
        record(message, tx)
        time.sleep(1.62 if message.body == 1 else 0)

    orders.send_many(range(5))
    assert app.drain().failed == 0
    assert watch.batches == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize("on_abort", ["singles", "isolate"])
def test_rule_2_a_timeout_charges_only_a_message_that_had_all_of_it(
    app, record, watch, ledger, on_abort
):
    orders, over, left_behind = app.queue("orders", attempts=1), threading.Event(), []

    @orders.transacted(timeout=0.4, on_abort=on_abort)
    def stuck_on_two(message, tx):
        record(message, tx)
        if message.body == 2:
            left_behind.append(threading.current_thread())
            over.wait()
            ledger.write(tx, -len(watch.runs))

    orders.send_many(range(5))
    report = app.drain()
    over.set()
    assert (report.handled, report.failed, report.dead) == (4, 1, 1)
    assert [body for _, body, _ in watch.runs].count(2) == 2
    assert "timeout of 0.4 s" in orders.dead_letters()[0].reason
    wait_until(lambda: not any(thread.is_alive() for thread in left_behind))
    assert ledger.numbers == [0, 1, 3, 4]


def test_rule_3_an_abort_rolls_back_all_and_starts_a_stretch_of_singles(
    app, orders, record, watch, ledger
):
    orders.transacted(batch=5)(failing_once(record, 2))
    orders.send_many(range(21))
    app.drain()
    assert watch.sizes == [3] + [1] * 11 + [5, 5]
    assert ledger.numbers == list(range(21))


def test_rule_3_further_failures_do_not_restart_the_count(app, orders, record, watch):
    orders.transacted(batch=5)(failing_once(record, 2, 7))
    orders.send_many(range(20))
    app.drain()
    assert watch.sizes[:13] == [3] + [1] * 11 + [5]
    assert sum(watch.sizes[13:]) == 5
    if "FERRYQ_BROKER" not in os.environ:  # Behind a broker, the last batch is sometimes split.
        assert watch.sizes[13:] == [5]


def test_rule_4_one_batch_of_a_queue_at_a_time(app, orders):
    open_now, most = set(), []

    @orders.transacted(batch=5)
    def overlap(message, tx):
        open_now.add(message.batch_id)
        most.append(len(open_now))
        time.sleep(0.01)
        open_now.discard(message.batch_id)

    orders.send_many(range(30))
    app.drain(concurrency=8)
    assert max(most) == 1


def test_rule_4_concurrent_batches_are_full_ones(app, orders, record):
    orders.transacted(batch=20, concurrent=True)(record)
    orders.send_many(range(100))
    assert app.drain(concurrency=16).commits == 5


def test_rule_4_batches_overlap_when_concurrent(app_on, postgres_url):
    app = app_on(postgres_url)
    orders, together = app.queue("orders", attempts=1), threading.Barrier(3, timeout=10)
    orders.transacted(batch=2, concurrent=True)(lambda message, tx: together.wait())
    orders.send_many(range(6))
    assert app.drain(concurrency=3).handled == 6


@pytest.mark.parametrize("isolation", [None, "serializable"])
def test_rule_4_conflicts_are_retried_uncharged(app_on, postgres_url, isolation):
    app = app_on(postgres_url)
    transfers, seen = app.queue("transfers", attempts=1), set()
    with app.transaction() as tx:
        tx.execute("create table accounts as select n, 0 as balance from generate_series(0, 1) n")

    @transfers.transacted(batch=2, concurrent=True, isolation=isolation)
    def credit(message, tx):
        seen.add(tx.execute("show transaction_isolation").fetchone()[0])
        tx.execute("update accounts set balance = balance + 1 where n = %s", [message.body])
        time.sleep(0.05)

    transfers.send_many([0, 1, 1, 0] * 2)
    report = app.drain(concurrency=2)
    assert (report.handled, report.failed, seen) == (8, 0, {isolation or "read committed"})
    with app.transaction() as tx:
        assert tx.execute("select balance from accounts").fetchall() == [(4,), (4,)]


@pytest.mark.parametrize("drains", [False, True], ids=["worker", "drain"])
def test_rule_4_pools_share_the_only_writer_by_their_concurrency(app_on, sqlite_path, drains):
    app, order = app_on(sqlite_path), []
    for name, concurrency in [("big", 12), ("small", 4)]:
        queue = app.queue(name)
        queue.transacted(batch=5)(lambda m, tx, name=name: (order.append(name), time.sleep(0.002)))
        queue.send_many(range(300))
        app.pool(name, queues=[queue], concurrency=concurrency)
    if drains:
        app.drain(concurrency=16)
    else:
        with app.worker():
            wait_until(lambda: len(order) >= 300)
    assert 0.6 < order[:300].count("big") / 300 < 0.9


@pytest.mark.parametrize(("smallest", "sizes"), [(3, [3, 3]), (1, [1] * 6)])
def test_rule_5_the_smallest_batch_applies(app, orders, record, watch, smallest, sizes):
    orders.transacted("a", batch=50)(record)
    orders.transacted("b", batch=smallest)(record)
    orders.send_many(range(6), kind="a")
    app.drain()
    assert watch.sizes == sizes


def test_rule_6_urgent_work_overtakes_a_batch(app_on, app, orders, record, watch, database, ledger):
    started, sender = threading.Event(), app_on(database).queue("orders")

    @orders.transacted(batch=100)
    def slow(message, tx):
        record(message, tx)
        started.set()
        time.sleep(0.02 if -1 not in [body for _, body, _ in watch.runs] else 0)

    orders.send_many(range(100), priority="low")
    with app.worker():
        started.wait()
        sender.send(-1, priority="high")
        wait_until(lambda: len(ledger.items) == 101)
    assert ledger.numbers.index(-1) < 30
    assert [n for n in ledger.numbers if n >= 0] == list(range(100))
    assert len(watch.runs) == 101
    assert not watch.charged()


def test_rule_6_a_batch_lets_another_writer_in(app_on, sqlite_path):
    app, handled = app_on(sqlite_path), []
    orders = app.queue("orders")
    orders.transacted()(lambda message, tx: (handled.append(message.body), time.sleep(0.02)))
    orders.send_many(range(100))
    with app.worker():
        wait_until(lambda: handled)
        app_on(sqlite_path).queue("other").send("in between")
        assert len(handled) < 50


def test_rule_7_isolate_replays_the_innocent_as_a_batch(app, orders, record, watch):
    orders.transacted(batch=10, on_abort="isolate")(failing_once(record, 4))
    orders.send_many(range(10))
    app.drain()
    assert watch.batches == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 5, 6, 7, 8, 9], [4]]
    assert watch.charged() == {4}


def test_rule_7_a_list_is_halved_to_find_the_culprit(app, ledger):
    orders, calls = app.queue("orders", attempts=1), []

    @orders.transacted_many(batch=16)
    def write(messages, tx):
        calls.append(len(messages))
        for message in messages:
            ledger.write(tx, 1 // (message.body - 5) * 0 + message.body)

    orders.send_many(range(16))
    report = app.drain()
    assert calls == [16, 8, 4, 4, 2, 1, 1, 2, 8]
    assert (report.handled, report.failed) == (15, 1)
    assert [letter.body for letter in orders.dead_letters()] == [5]


@pytest.mark.parametrize("on_abort", ["singles", "isolate"])
def test_rule_7_a_failure_at_commit_is_traced_to_its_message(app, sql, ledger, on_abort):
    sql("create table parents (id integer primary key)")
    sql("create table children (parent integer references parents deferrable initially deferred)")
    orders = app.queue("orders", attempts=1)

    @orders.transacted(on_abort=on_abort)
    def orphan_three(message, tx):
        ledger.write(tx, message.body)
        if message.body == 3:
            tx.execute("insert into children values (1)")

    orders.send_many(range(8))
    assert app.drain().failed == 1
    assert ledger.numbers == [0, 1, 2, 4, 5, 6, 7]
    assert "foreign key" in orders.dead_letters()[0].reason.lower()


@pytest.mark.parametrize("error", [ferryq.Retry(after=60), ferryq.Reject("no")])
def test_rule_7_retry_and_reject_undo_their_own_writes_and_start_no_singles(
    app, orders, record, watch, ledger, error
):
    orders.transacted(batch=5)(failing_once(record, 2, error=error))
    orders.send_many(range(10))
    app.drain()
    assert watch.sizes == [3, 4, 5]
    assert ledger.numbers == [0, 1, 3, 4, 5, 6, 7, 8, 9]


def test_a_replay_gets_a_freshly_decoded_body(app, orders):
    seen = Counter()

    @orders.transacted()
    def consume(message, tx):
        seen[name := message.body.pop("name")] += 1
        assert name == "first" or message.attempt > 1

    orders.send_many([{"name": "first"}, {"name": "second"}])
    assert app.drain().failed == 1
    assert seen == {"first": 2, "second": 2}


def test_auto_grows_the_batch_for_a_quick_handler(app, orders, watch):
    orders.transacted(batch="auto")(lambda message, tx: watch(message))
    orders.send_many(range(3000))
    assert app.drain().handled == 3000
    assert max(watch.sizes) > 100
