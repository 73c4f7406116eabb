"""A send joins a transaction on asyncpg or psycopg2, bare or under SQLAlchemy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

import ferryq
from tests.support.proxy import Proxy


@pytest.fixture
def database(postgres_url):
    return postgres_url


@asynccontextmanager
async def on_asyncpg(url):
    async with (
        asyncpg.create_pool(url, min_size=1, max_size=1) as pool,
        pool.acquire() as tx,
        tx.transaction(),
    ):
        yield tx


@asynccontextmanager
async def on_psycopg2(url):
    with closing(psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)) as tx, tx:
        yield tx


@asynccontextmanager
async def on_async_session(url):
    engine = create_async_engine(url.replace("postgresql", "postgresql+asyncpg", 1))
    try:
        async with AsyncSession(engine) as tx, tx.begin():
            yield tx
    finally:
        await engine.dispose()


@asynccontextmanager
async def on_session(url):
    engine = create_engine(url.replace("postgresql", "postgresql+psycopg2", 1))
    try:
        with Session(engine) as tx, tx.begin():
            yield tx
    finally:
        engine.dispose()


@asynccontextmanager
async def on_async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url) as tx:
        yield tx


async def until_a_lock_is_awaited(sql):
    while not sql(
        "select 1 from pg_locks join pg_stat_activity using (pid) "
        "where not granted and datname = current_database()"
    ):
        await asyncio.sleep(0.01)


def blocked(queue):
    return len(queue.peek(None, state="blocked"))


each_driver = pytest.mark.parametrize(
    "transaction", [on_asyncpg, on_psycopg2, on_async_session, on_session]
)


@each_driver
def test_sends_commit_and_roll_back_with_the_transaction(app, database, transaction):
    orders, events = app.queue("orders"), app.topic("events")
    audit = events.subscription("audit")

    async def send(commits):
        async with transaction(database) as tx:
            id = await orders.asend("100% tè", tx=tx, priority=-5, ttl=600, properties={"a": 1})
            await orders.asend(b"\0\xff", tx=tx, id="raw")
            await orders.asend("repeat", tx=tx, id="raw")
            await orders.arequest("keyed", tx=tx, order_key="key")
            await events.asend("event", tx=tx)
            many = [ferryq.Outgoing(n, id=str(n % 150), order_key="many") for n in range(200)]
            assert await events.asend_many(many, tx=tx) == (150, 50)
            assert orders.stats().ready == 0
            if not commits:
                raise KeyError
        return id

    with pytest.raises(KeyError):
        asyncio.run(send(commits=False))
    assert (orders.stats().ready, blocked(audit)) == (0, 0)
    id = asyncio.run(send(commits=True))
    assert (orders.find(id).body, orders.find("raw").body) == ("100% tè", b"\0\xff")
    assert (len(orders.peek()), blocked(orders)) == (2, 1)
    assert (len(audit.peek()), blocked(audit)) == (1, 150)


@each_driver
def test_a_debounced_task_replaces_a_job_in_a_group(app, database, transaction):
    reindex = app.queue("pages").task("reindex")(lambda revision: revision)

    async def edit():
        async with transaction(database) as tx:
            task = reindex.using(tx=tx, debounce="page", group="edits")
            jobs = [await task.aenqueue(revision) for revision in range(2)]
            await task.aenqueue_many((revision,) for revision in range(200))
        return jobs

    assert [job.status().state for job in asyncio.run(edit())] == ["cancelled"] * 2
    assert (app.group("edits").counts().cancelled, app.drain().handled) == (201, 1)


def test_unschedule_on_psycopg2_tells_whether_there_was_one(app, database):
    reports = app.queue("reports")
    with closing(psycopg2.connect(database)) as tx, tx:
        reports.schedule("daily", "1d", {}, tx=tx)
        assert [reports.unschedule("daily", tx=tx) for _ in range(2)] == [True, False]


@each_driver
def test_a_send_is_one_round_trip(app, postgres, database, transaction):
    orders = app.queue("orders")

    async def second_send(proxy):
        async with transaction(proxy.in_front_of(database)) as tx:
            await orders.asend(1, tx=tx, id="first")
            proxy.round_trips = 0
            await orders.asend(2, tx=tx, id="second")
            return proxy.round_trips

    with Proxy(postgres.port) as proxy:
        assert asyncio.run(second_send(proxy)) == 1


@each_driver
def test_a_transaction_on_another_database_is_refused(app, postgres, transaction):
    async def send():
        async with transaction(postgres.url()) as tx:
            await app.queue("orders").asend(1, tx=tx)

    with pytest.raises(ferryq.ConfigError, match="another database"):
        asyncio.run(send())


@each_driver
def test_the_servers_refusal_is_explained(app, database, sql, transaction):
    async def send():
        async with transaction(database) as tx:
            await app.queue("orders").asend(1, tx=tx)

    app.queue("orders").stats()
    sql("drop table ferryq_messages cascade")
    with pytest.raises(ferryq.StorageError, match="has lost Ferryq's tables"):
        asyncio.run(send())


@each_driver
def test_sends_that_wait_for_a_transaction_leave_it_a_thread(app, database, sql, transaction):
    orders = app.queue("orders")

    async def repeat():
        async with transaction(database) as tx:
            await orders.asend("repeat", tx=tx, id="tea")

    async def send():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with transaction(database) as tx, asyncio.timeout(10):
            await orders.asend("first", tx=tx, id="tea")
            waiting = asyncio.create_task(repeat())
            await until_a_lock_is_awaited(sql)
            await orders.asend_many(["second"], tx=tx)
        await waiting

    asyncio.run(send())
    assert [letter.body for letter in orders.peek()] == ["first", "second"]


@pytest.mark.parametrize(
    "transaction", [on_asyncpg, on_psycopg2, on_async_session, on_async_psycopg]
)
def test_a_send_that_waits_for_a_lock_can_be_cancelled(app, database, sql, transaction):
    orders = app.queue("orders")

    async def repeat():
        async with transaction(database) as tx:
            await orders.asend("undone", tx=tx)
            await orders.asend("repeat", tx=tx, id="tea")

    async def send():
        async with transaction(database) as tx:
            await orders.asend("first", tx=tx, id="tea")
            waiting = asyncio.create_task(repeat())
            await until_a_lock_is_awaited(sql)
            waiting.cancel()
            await asyncio.wait([waiting], timeout=10)
            assert waiting.cancelled()

    asyncio.run(send())
    assert [letter.body for letter in orders.peek()] == ["first"]


def test_a_send_is_stopped_even_if_its_cancellation_is_repeated(app, database, sql):
    """An AnyIO cancel scope, as in Starlette, cancels its task again until that has ended."""
    orders = app.queue("orders")

    async def repeat():
        async with on_psycopg2(database) as tx:
            await orders.asend("repeat", tx=tx, id="tea")

    async def send():
        async with on_psycopg2(database) as tx, asyncio.timeout(10):
            await orders.asend("first", tx=tx, id="tea")
            waiting = asyncio.create_task(repeat())
            await until_a_lock_is_awaited(sql)
            while waiting.cancel():
                await asyncio.sleep(0.01)
        assert waiting.cancelled()

    asyncio.run(send())


def test_sends_on_one_asyncpg_connection_take_turns(app, database):
    orders = app.queue("orders")

    async def send():
        async with on_asyncpg(database) as tx:
            await asyncio.gather(*[orders.asend(n, tx=tx) for n in range(5)])

    asyncio.run(send())
    assert [letter.body for letter in orders.peek()] == [0, 1, 2, 3, 4]


def test_an_async_engine_or_sessionmaker_as_tx_is_told_how_to_begin(app):
    engine = create_async_engine("postgresql+asyncpg://")
    for tx, fix in (engine, "engine"), (async_sessionmaker(engine), "sessions"):
        with pytest.raises(ferryq.ConfigError, match=f"`async with {fix}.begin"):
            asyncio.run(app.queue("orders").asend(1, tx=tx))


def test_a_blocking_send_joins_psycopg2_and_refuses_asyncpg(app, database):
    orders = app.queue("orders")
    with closing(psycopg2.connect(database)) as tx:
        orders.send("lost", tx=tx)
        tx.rollback()
        orders.send("seen", tx=tx, id="tea")
        with orders.session("cart", tx=tx) as cart:
            cart.send("repeat", id="tea")
            cart.send("kept", id="cake")
        tx.commit()
        tx.autocommit = True
        orders.send_many(range(200), tx=tx)
    assert [letter.body for letter in orders.peek(None)] == ["seen", "kept", *range(200)]

    async def send():
        async with on_asyncpg(database) as tx:
            orders.send(1, tx=tx)

    with pytest.raises(ferryq.ConfigError, match="asend"):
        asyncio.run(send())


def test_a_connection_that_rounds_floats_is_known_for_the_same_database(postgres_url):
    with (
        closing(ferryq.App(postgres_url)) as app,
        closing(psycopg2.connect(postgres_url, options="-c extra_float_digits=-3")) as tx,
    ):
        app.queue("orders").send(1, tx=tx)
        tx.commit()
        assert app.queue("orders").stats().ready == 1
