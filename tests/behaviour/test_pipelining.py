"""On PostgreSQL a batch does not wait for each write, and ends as if it had."""

from contextlib import suppress

import psycopg
import pytest
from sqlalchemy import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import ferryq
from tests.support.databases import execute
from tests.support.waiting import wait_until

INSERT = "insert into things values (%s)"


class Base(DeclarativeBase):
    pass


class Thing(Base):
    __tablename__ = "things"

    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@pytest.fixture
def url(url):
    execute(url, "create table things (n integer primary key)")
    return url


@pytest.fixture
def jobs(url, proxy, app_on):
    app = app_on(proxy.in_front_of(url))
    return app, app.queue("jobs", attempts=1)


def things(url):
    return [n for (n,) in execute(url, "select n from things order by n")]


def only_writes(message, tx):
    tx.execute(INSERT, [message.body])
    with tx.cursor() as cursor:
        cursor.execute("update things set n = n where n = %s", [message.body])


def reads_first(message, tx):
    tx.execute("select count(*) from things where n = %s", [message.body]).fetchone()
    tx.execute(INSERT, [message.body])


@pytest.mark.parametrize(
    ("handler", "pipeline", "waits"),
    [(only_writes, True, 0), (reads_first, True, 1), (reads_first, False, 2)],
)
def test_only_what_needs_an_answer_costs_a_round_trip(jobs, url, proxy, handler, pipeline, waits):
    app, queue = jobs
    queue.transacted(pipeline=pipeline)(handler)
    queue.send_many(range(300))
    proxy.round_trips, proxy.latency = 0, 0.002
    app.drain()
    assert (things(url), proxy.round_trips // 300) == (list(range(300)), waits)


def test_a_handlers_send_costs_no_round_trip(jobs, proxy):
    app, queue = jobs
    mail = app.queue("mail")
    queue.transacted()(lambda message, tx: mail.send(message.body) and None)
    queue.send_many(range(300))
    proxy.round_trips, proxy.latency = 0, 0.002
    app.drain()
    assert (proxy.round_trips < 300, mail.stats().ready) == (True, 300)


@pytest.mark.parametrize("by_orm", [False, True])
def test_sqlalchemys_inserts_are_pipelined_and_only_a_refused_one_fails(jobs, url, proxy, by_orm):
    app, queue = jobs

    @queue.transacted(on_abort="isolate")
    def handle(message, tx: Session):
        if by_orm:
            tx.add(Thing(n=message.body))
        else:
            tx.execute(insert(Thing).values(n=message.body))

    queue.send_many([*range(300), 7])
    proxy.round_trips, proxy.latency = 0, 0.002
    app.drain()
    assert (things(url), proxy.round_trips < 300) == (list(range(300)), True)
    assert [letter.body for letter in queue.dead_letters()] == [7]
    assert "UniqueViolation" in queue.dead_letters()[0].reason


def test_a_backlog_that_waits_for_round_trips_is_told_once_of_concurrent(jobs, proxy, caplog):
    app, queue = jobs
    queue.transacted(batch=10)(lambda message, tx: tx.execute("select 1").fetchone() and None)
    queue.send_many(range(250))
    app.close()  # so that the new connections see only the distant server
    proxy.latency = 0.01
    app.drain()
    assert caplog.text.count("set concurrent=True") == 1


def test_no_write_commits_by_itself_after_begin_has_failed(jobs, url, proxy):
    (app, queue), calls = jobs, []

    @queue.transacted()
    def handle(message, tx):
        calls.append(message.body)
        for n in range(3):
            tx.execute(INSERT, [n + 10 * len(calls)])
            wait_until(lambda: not proxy.rewrites)
            things(url)  # which takes long enough for the next write to travel alone

    queue.send(None)
    proxy.rewrites[b"*/ begin\0"] = b"*/ bagin\0"
    app.drain()
    assert things(url) == [20, 21, 22]


def test_a_write_returns_before_its_answer_and_rowcount_waits_for_it(jobs, url):
    (app, queue), counts = jobs, []

    @queue.transacted()
    def handle(message, tx):
        cursor = tx.execute(f"{INSERT} on conflict do nothing", [1])
        rival.commit()
        counts.append(cursor.rowcount)

    with psycopg.connect(url) as rival:
        rival.execute(INSERT, [1])
        queue.send(None)
        app.drain()
    assert counts == [0]


@pytest.mark.parametrize("observes", [False, True])
def test_only_the_sender_of_a_failed_write_sees_its_error(jobs, url, observes):
    (app, queue), caught = jobs, []

    @queue.transacted()
    def handle(message, tx):
        try:
            if observes:
                tx.execute("select 1")
            tx.execute(INSERT, [message.body % 100])
        except psycopg.errors.UniqueViolation:
            caught.append(message.body)
            raise ferryq.Reject("a duplicate") from None

    queue.send_many([*range(20), 107, *range(20, 40)])
    app.drain()
    assert (things(url), set(caught)) == (list(range(40)), {107})
    assert [(dead.body, dead.reason) for dead in queue.dead_letters()] == [(107, "a duplicate")]


def test_a_handler_cannot_hide_that_its_batch_is_void(jobs, url):
    app, queue = jobs

    @queue.transacted()
    def handle(message, tx):
        with suppress(Exception):
            tx.execute("select 1")
        tx.execute(INSERT, [message.body % 100])

    queue.send_many([1, 101, 2])
    app.drain()
    assert (things(url), [dead.body for dead in queue.dead_letters()]) == ([1, 2], [101])


def test_slow_writes_do_not_let_a_batch_run_ahead_of_the_server(jobs, url):
    (app, queue), ahead = jobs, []
    execute(url, "create sequence finished")

    @queue.transacted()
    def handle(message, tx):
        [(finished,)] = execute(url, "select last_value * is_called::int from finished")
        ahead.append(message.body - finished)
        tx.execute("insert into things select nextval('finished') from pg_sleep(0.2)")

    queue.send_many(range(6))
    app.drain()
    assert (len(ahead), max(ahead)) == (6, 0)


def test_the_timeout_holds_for_a_last_write_that_had_always_been_quick(jobs, url):
    app, queue = jobs
    queue.transacted(timeout=2)(lambda message, tx: tx.execute(INSERT, [message.body]) and None)
    with psycopg.connect(url) as rival, app.worker() as worker:
        queue.send_many(range(1000))
        wait_until(lambda: worker.report.handled == 1000)
        rival.execute(INSERT, [-1])
        queue.send(-1)
        wait_until(lambda: worker.report.dead)
    assert "Timeout" in queue.dead_letters()[0].reason
