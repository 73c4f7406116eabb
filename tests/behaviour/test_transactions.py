"""Sends inside a transaction: Ferryq's own, a handler's, or the caller's."""

import asyncio
import contextvars
import sqlite3
import sys
import threading
from contextlib import closing, suppress

import psycopg
import pytest

import ferryq
from tests.support.waiting import wait_until, wait_until_woken

NEW_SQLITE3 = pytest.mark.skipif(sys.version_info < (3, 12), reason="autocommit= is new in 3.12")
# The database, the driver's options, and whether the caller has to say BEGIN.
MODES = [
    pytest.param("sqlite", {}, False, id="sqlite-legacy"),
    pytest.param("sqlite", {"isolation_level": None}, True, id="sqlite-manual"),
    pytest.param("sqlite", {"autocommit": False}, False, id="sqlite-pep249", marks=NEW_SQLITE3),
    pytest.param("sqlite", {"autocommit": True}, True, id="sqlite-autocommit", marks=NEW_SQLITE3),
    pytest.param("postgres", {}, False, id="psycopg"),
    pytest.param("postgres", {"autocommit": True}, True, id="psycopg-autocommit"),
    pytest.param("postgres", {"row_factory": psycopg.rows.dict_row}, False, id="psycopg-dicts"),
]


@pytest.fixture
def connect(database, on_postgres):
    return lambda **options: closing(
        (psycopg if on_postgres else sqlite3).connect(database, **options)
    )


@pytest.mark.parametrize("first_use", [True, False], ids=["first use", "later"])
@pytest.mark.parametrize(("database", "options", "manual"), MODES, indirect=["database"])
def test_a_send_shares_the_fate_of_the_callers_transaction(
    app, connect, ledger, options, manual, first_use
):
    orders = app.queue("orders", priority_rules={"vip = TRUE": "high"})
    if not first_use:
        orders.stats()
    with connect(**options) as own:
        for end in ("rollback", "commit"):
            if manual:
                own.execute("begin")
            orders.send(end, tx=own, properties={"vip": True})
            ledger.write(own, end)
            orders.send_many([end, ferryq.Outgoing(end, id="1")], tx=own)
            own.execute(end) if manual else getattr(own, end)()
    assert ledger.items == ["commit"]
    assert [(it.body, it.priority) for it in orders.peek()] == [("commit", p) for p in (10, 0, 0)]


def test_first_use_may_follow_the_callers_own_write(orders, connect, ledger):
    with connect() as own:
        ledger.write(own, "tea")
        orders.send("tea", tx=own)
        own.commit()
    assert (ledger.items, orders.stats().ready) == (["tea"], 1)


def test_an_autocommit_connection_sends_at_once(orders, connect, on_postgres):
    with connect(**{"autocommit": True} if on_postgres else {"isolation_level": None}) as own:
        orders.send("tea", tx=own)
        orders.send_many(["cake", "milk"], tx=own)
        assert orders.stats().ready == 3


def test_a_worker_wakes_at_the_callers_commit(app, orders, connect, note, seen, stored):
    orders.handler()(note)

    def exchange():
        seen.clear()
        orders.send("tea", tx=own)
        assert (stored(), seen) == (0, [])
        own.commit()
        wait_until(lambda: seen and not stored())

    with app.worker(), connect() as own:
        wait_until_woken(exchange)


def test_asend_takes_the_callers_connection(orders, connect):
    with connect() as own:
        asyncio.run(orders.asend("tea", tx=own))
        assert orders.stats().ready == 0
        own.commit()
    assert orders.stats().ready == 1


def test_a_connection_to_another_database_is_refused(orders, tmp_path, postgres):
    elsewhere = postgres.create_database()
    connections = [sqlite3.connect(tmp_path / "other.db"), psycopg.connect(elsewhere)]
    for connection in [*connections, sqlite3.connect(":memory:")]:
        with closing(connection), pytest.raises(ferryq.ConfigError, match=r"^tx "):
            orders.send("tea", tx=connection)
    postgres.drop_database(elsewhere)
    assert orders.stats().ready == 0


def test_sends_and_nested_transactions_join_the_open_one(app, orders, ledger):
    for fails in (True, False):
        with suppress(KeyError), app.transaction() as tx:
            orders.send(fails)
            with app.transaction() as nested:
                assert nested is tx
                ledger.write(nested, fails)
            if fails:
                raise KeyError
    assert (ledger.items, [letter.body for letter in orders.peek()]) == (["False"], [False])


def test_a_nested_transaction_that_fails_undoes_only_itself(app, orders, ledger):
    with app.transaction() as tx:
        ledger.write(tx, "kept")
        with suppress(KeyError), app.transaction():
            orders.send("lost")
            raise KeyError
    assert (ledger.items, orders.stats().ready) == (["kept"], 0)


def test_what_a_transacted_handler_sends_commits_with_it(app, orders, ledger):
    mail = app.queue("mail")

    @orders.transacted()
    def confirm(message, tx):
        mail.send(message.body)
        with app.transaction() as nested:
            ledger.write(nested, message.body)
        assert message.body != 1 or message.attempt > 1

    orders.send_many(range(3))
    app.drain()
    assert sorted(letter.body for letter in mail.peek()) == sorted(ledger.numbers) == [0, 1, 2]


def test_tx_is_the_drivers_connection_and_fully_durable(app, orders, on_postgres, seen):
    settings = {"pragma journal_mode": "wal", "pragma synchronous": 2, "pragma foreign_keys": 1}
    if on_postgres:
        settings = {"show synchronous_commit": "on"}

    @orders.transacted()
    def look(message, tx):
        assert isinstance(tx, (psycopg if on_postgres else sqlite3).Connection)
        seen.append({query: tx.execute(query).fetchone()[0] for query in settings})

    app.queue("orders", attempts=1).send("tea")
    app.drain()
    assert seen == [settings]


def test_a_worker_cannot_run_inside_a_transaction(app):
    with app.transaction(), pytest.raises(ferryq.TransactionError, match="start it outside"):
        app.drain()


def test_a_transaction_may_end_in_another_context_than_it_began_in(app, orders):
    block = app.transaction()
    tx = contextvars.copy_context().run(block.__enter__)
    orders.send(1, tx=tx)
    contextvars.copy_context().run(block.__exit__, None, None, None)
    orders.handler()(lambda message: None)
    assert app.drain().handled == 1


def test_the_tx_of_an_ended_transaction_is_refused(app, orders, ledger):
    with app.transaction() as tx:
        pass
    with pytest.raises(ferryq.TransactionError, match="has ended"):
        orders.send(1, tx=tx)
    with pytest.raises(ferryq.TransactionError, match="has ended"):
        ledger.write(tx, "late")
    assert ledger.items == []


def test_a_handler_may_take_a_role_with_no_rights_on_the_queue(app_on, postgres_url):
    app, roles = app_on(postgres_url), []

    @app.queue("orders", attempts=1).transacted()
    def restricted(message, tx):
        tx.execute("set local role pg_monitor")
        roles.append(tx.execute("select current_user").fetchone()[0])

    app.queue("orders").send(1)
    assert (app.drain().handled, roles) == (1, ["pg_monitor"])


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_task_does_not_wait_for_a_lock_that_its_own_loop_holds(app, orders):
    async def hold():
        with app.transaction():
            orders.send("held")
            await asyncio.sleep(0)

    async def main():
        return await asyncio.gather(hold(), hold(), orders.asend("waiting"), return_exceptions=True)

    _, refused, _ = asyncio.run(main())
    assert "another task on this event loop" in str(refused)
    assert sorted(letter.body for letter in orders.peek()) == ["held", "waiting"]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_text_factory_does_not_confuse_a_send(app, orders):
    with app.transaction() as tx:
        tx.text_factory = bytes
        orders.send("tea", id="1", order_key="ann")
        assert tx.text_factory is bytes
    assert [letter.id for letter in orders.peek()] == ["1"]


def test_a_cancelled_asend_rolls_back_with_its_transaction(app, orders, ledger):
    async def order(number):
        with app.transaction() as tx:
            ledger.write(tx, number)
            await orders.asend(number, id=f"order {number}")

    async def cancel_each():
        for number in range(200):
            ordering = asyncio.create_task(order(number))
            for _ in range(1 + number % 12):
                await asyncio.sleep(0)
            ordering.cancel()
            with suppress(asyncio.CancelledError):
                await ordering

    asyncio.run(cancel_each())
    assert handled(app, orders) == ledger.numbers


@pytest.mark.parametrize("more", [0, 1000], ids=["at its end", "midway"])
def test_an_asend_many_that_is_cancelled_while_it_reads_sends_nothing(orders, more):
    reading, cancelled, rest = threading.Event(), threading.Event(), iter(range(more))

    def bodies():
        yield "first"
        reading.set()
        assert cancelled.wait(20)
        yield from rest

    async def cancel():
        sending = asyncio.create_task(orders.asend_many(bodies()))
        assert await asyncio.to_thread(reading.wait, 20)
        sending.cancel()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await sending

    asyncio.run(cancel())
    assert orders.stats().ready == 0
    assert len(list(rest)) >= more - 1


def test_a_task_that_was_cancelled_may_send_as_it_cleans_up(app, orders):
    async def clean_up():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(20)
        await orders.asend_many([1, 2])

    asyncio.run(clean_up())
    assert handled(app, orders) == [1, 2]


def test_an_asynchronous_iterable_is_refused_with_the_fix(orders):
    async def bodies():
        yield 1

    with pytest.raises(ferryq.InvalidMessage, match="async for"):
        asyncio.run(orders.asend_many(bodies()))


def test_asends_may_overlap_in_one_transaction(app, orders):
    async def send_all():
        with app.transaction():
            await asyncio.gather(*(orders.asend(n % 50, id=str(n % 50)) for n in range(100)))

    asyncio.run(send_all())
    assert handled(app, orders) == list(range(50))


def handled(app, orders):
    bodies = []
    orders.transacted()(lambda message, tx: bodies.append(message.body))
    app.drain()
    return sorted(bodies)
