"""How many connections a process holds."""

import multiprocessing
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest

import ferryq
from tests.support.postgres import database_name
from tests.support.waiting import wait_until

OPEN = "select count(*) from pg_stat_activity where datname = %s and backend_type ~ 'client'"


@pytest.fixture
def count(postgres, postgres_url):
    """Counts the connections to the test's database."""
    with psycopg.connect(postgres.url(), autocommit=True) as watcher:
        yield lambda: watcher.execute(OPEN, [database_name(postgres_url)]).fetchone()[0]


@pytest.fixture
def open_app(postgres_url):
    with ExitStack() as apps:
        yield lambda url=postgres_url, **options: apps.enter_context(
            closing(ferryq.App(url, **options))
        )


def most_until(count, condition):
    counts = []
    wait_until(lambda: counts.append(count()) or condition(), 60)
    return max(counts)


def test_a_worker_whose_handlers_send_holds_six_connections_and_then_three(open_app, count):
    app = open_app()
    jobs, mail = app.queue("jobs"), app.queue("mail")
    jobs.handler()(lambda message: mail.send(message.body, id=message.id) and None)
    jobs.send_many(range(200))
    with app.worker() as worker:
        assert most_until(count, lambda: worker.report.handled == 200) <= 6
        wait_until(lambda: count() <= 3, 10)
    app.close()
    wait_until(lambda: count() == 0)


@pytest.mark.parametrize("transacted", [True, False])
def test_handlers_that_hold_every_connection_they_may_starve_no_worker(open_app, count, transacted):
    app, inside, done = open_app(max_connections=5), threading.Semaphore(0), threading.Event()
    jobs, mail = app.queue("jobs", attempts=1), app.queue("mail")

    def hold(message, tx):
        inside.release()
        done.wait(60)
        app.queue(f"declared for {message.body}", attempts=2).send("on another connection")

    def hold_own(message):
        with app.transaction() as tx:
            hold(message, tx)

    if transacted:
        jobs.transacted(concurrent=True, batch=1)(hold)
    else:
        jobs.handler()(hold_own)
    mail.handler()(lambda message: None)
    jobs.send_many(range(8))
    mail.send("later", delay=1.5)
    with app.worker() as worker:
        assert all(inside.acquire(timeout=20) for _ in range(2))
        most = most_until(count, lambda: worker.report.handled == 1)
        done.set()
        most = max(most, most_until(count, lambda: worker.report.handled == 9))
    assert (most <= 5, worker.report.failed) == (True, 0)


def test_threads_take_turns_on_the_connections_that_they_are_allowed(open_app, count):
    app = open_app(max_connections=2)
    jobs = app.queue("jobs")

    def send(number):
        with app.transaction():
            jobs.send(number)

    with ThreadPoolExecutor(12) as threads:
        sends = [threads.submit(send, number) for number in range(60)]
        assert most_until(count, lambda: all(each.done() for each in sends)) <= 2
    assert jobs.stats().ready == 60


def test_with_one_connection_a_transaction_can_still_declare_a_queue(open_app, count):
    app = open_app(max_connections=1)
    with app.transaction():
        app.queue("new", dedupe_window=5).send("tea")
    assert (app.queue("new").stats().ready, count()) == (1, 1)


def test_a_worker_with_too_few_connections_is_refused(open_app):
    app = open_app(max_connections=2)
    app.queue("jobs").handler()(lambda message: None)
    with pytest.raises(ferryq.ConfigError, match="max_connections of 3 or more"):
        app.drain()


def test_a_failure_to_connect_is_raised_and_not_logged(open_app, postgres_url, caplog):
    with pytest.raises(ferryq.Unavailable, match="does not exist"):
        open_app(postgres_url + "_mistyped").queue("jobs").send("tea")
    assert caplog.records == []


def interrupt_sends_while_connecting(url):
    import ferryq.storage.postgres.writer  # An interrupt must not land in an import.

    asked, may_connect = [], threading.Event()

    def password():
        asked.append(may_connect.wait())
        return "unused"

    jobs = ferryq.App(url, max_connections=2, password=password).queue("jobs")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(20):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            jobs.send("interrupted")
    may_connect.set()
    jobs.send("in peace")
    return len(asked), [letter.body for letter in jobs.peek()]


def test_sends_that_were_interrupted_while_connecting_swallow_no_connections(postgres_url):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        opened, sent = process.submit(interrupt_sends_while_connecting, postgres_url).result()
    assert sent == ["in peace"]
    assert opened < 10
