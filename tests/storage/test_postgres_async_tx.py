"""An `async def` handler's `tx` on PostgreSQL behaves as psycopg's own AsyncConnection does."""

import asyncio
from contextlib import closing

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types import TypeInfo

import ferryq
from ferryq.testing import Sandbox
from tests.support.databases import execute
from tests.support.proxy import Proxy

INSERT = "insert into things values (%s)"
SERIES = "select generate_series(1, 250) as n"


@pytest.fixture
def database(postgres_url):
    execute(postgres_url, "create table things (n integer primary key)")
    return postgres_url


async def things(tx):
    return await (await tx.execute("select n from things order by n")).fetchall()


async def cursors(tx):
    async with tx.cursor(row_factory=dict_row, binary=True) as cursor:
        assert isinstance(cursor, psycopg.AsyncCursor)
        assert await cursor.execute(SERIES) is cursor
        assert cursor.connection is tx
        cursor.arraysize = 2
        found = [await cursor.fetchone(), await cursor.fetchmany(), cursor.description[0].name]
        await cursor.scroll(240)
        found += [row async for row in cursor]
        await cursor.executemany(f"{INSERT} returning n", [[1], [2]], returning=True)
        found += [await cursor.fetchall(), cursor.nextset(), await cursor.fetchall()]
    return found, cursor.closed


async def named_cursor(tx):
    async with tx.cursor("named") as cursor:
        assert isinstance(cursor, psycopg.AsyncServerCursor)
        await cursor.execute(SERIES)
        return cursor.name, await cursor.fetchone(), [row async for row in cursor]


async def streams(tx):
    await tx.execute(INSERT, [1])
    rows = tx.cursor().stream(SERIES)
    first = await asyncio.ensure_future(anext(rows))
    return first, [row async for row in rows], await things(tx)


async def copies(tx):
    cursor = tx.cursor()
    async with cursor.copy("copy things from stdin") as copy:
        assert isinstance(copy, psycopg.AsyncCopy)
        await copy.write_row([1])
        await asyncio.ensure_future(copy.write("2\n"))
    count = cursor.rowcount
    async with cursor.copy("copy things to stdout") as copy:
        copy.set_types(["int4"])
        rows = [row async for row in copy.rows()]
    async with cursor.copy("copy things to stdout") as copy:
        return count, rows, [bytes(block) async for block in copy]


async def savepoints(tx):
    await tx.execute(INSERT, [1])
    with pytest.raises(psycopg.errors.UniqueViolation):
        async with tx.transaction():
            await tx.execute(INSERT, [1])
    async with tx.transaction() as outer:
        assert isinstance(outer, psycopg.AsyncTransaction)
        await tx.execute(INSERT, [2])
        async with tx.transaction():
            raise psycopg.Rollback(outer)
    return await things(tx)


async def pipelines(tx):
    async with tx.pipeline() as pipeline:
        await tx.execute(INSERT, [1])
        await pipeline.sync()
    return await things(tx), tx.info.transaction_status


async def other_classes_of_cursor(tx):
    await tx.execute(INSERT, [1])
    tx.cursor_factory = psycopg.AsyncClientCursor
    await tx.execute(INSERT, [2])
    await tx.cursor().executemany(INSERT, [[3], [4]])
    await psycopg.AsyncRawCursor(tx).execute("insert into things values ($1)", [5])
    text = tx.cursor().mogrify("select %s", ["a"]), sql.Identifier("a").as_string(tx)
    return await things(tx), text, (await TypeInfo.fetch(tx, "int4")).oid


async def cancelled_statement(tx):
    await tx.execute(INSERT, [1])
    with pytest.raises(TimeoutError):
        async with tx.transaction(), asyncio.timeout(0.1):
            await tx.execute("select pg_sleep(600)")
    return await things(tx)


@pytest.mark.parametrize(
    "use",
    [
        cursors,
        named_cursor,
        streams,
        copies,
        savepoints,
        pipelines,
        other_classes_of_cursor,
        cancelled_statement,
    ],
)
@pytest.mark.parametrize("in_task", [False, True])
def test_it_gives_what_psycopg_gives(app, database, use, in_task):
    async def on_psycopg():
        connection = await psycopg.AsyncConnection.connect(database)
        async with connection, connection.transaction(force_rollback=True):
            return await use(connection)

    expected, found, queue = asyncio.run(on_psycopg()), [], app.queue("jobs")

    @queue.transacted(timeout=10)
    async def handle(message, tx):
        await tx.execute("create table if not exists things (n integer primary key)")
        found.append(await (asyncio.ensure_future(use(tx)) if in_task else use(tx)))

    with Sandbox(app, database) as sandbox:
        queue.send(None)
        sandbox.drain()
    assert found == [expected]


def test_writes_cost_no_round_trip(database):
    port = int(psycopg.conninfo.conninfo_to_dict(database)["port"])
    with Proxy(port) as proxy, closing(ferryq.App(proxy.in_front_of(database))) as app:
        queue = app.queue("jobs")

        @queue.transacted()
        async def handle(message, tx):
            await tx.execute(INSERT, [message.body])
            async with tx.cursor() as cursor:
                await cursor.execute("update things set n = n where n = %s", [message.body])

        queue.send_many(range(600))
        proxy.round_trips = 0
        app.drain()
        assert proxy.round_trips < 300
    assert execute(database, "select count(*) from things") == [(600,)]


@pytest.mark.parametrize("waits_at", ["rowcount", "read", "return", "def", "task"])
def test_the_programs_loop_runs_while_a_write_waits_for_a_lock(app, database, waits_at):
    queue = app.queue("jobs", attempts=1)
    write = f"{INSERT} on conflict do nothing"

    @queue.transacted("def", timeout=10)
    def blocking(message, tx):
        tx.execute(write, [1])

    @queue.transacted(timeout=10)
    async def handle(message, tx):
        async def count():
            assert (await tx.execute(write, [1])).rowcount == 0

        if waits_at in ("rowcount", "task"):
            await (asyncio.ensure_future(count()) if waits_at == "task" else count())
        else:
            await tx.execute(write, [1])
        if waits_at == "read":
            await things(tx)

    async def main():
        waiting = "select 1 from pg_locks where not granted"
        async with await psycopg.AsyncConnection.connect(database) as rival, app.worker():
            await rival.execute(INSERT, [1])
            request = queue.request(None, kind="def" if waits_at == "def" else None)
            async with asyncio.timeout(8):
                while not await (await rival.execute(waiting)).fetchone():
                    pass
            await rival.commit()
            await request

    asyncio.run(main())
    assert list(queue.dead_letters()) == []
