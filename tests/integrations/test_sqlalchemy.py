import asyncio
from contextlib import suppress
from typing import NewType, Optional

import aiosqlite
import psycopg
import pytest
from sqlalchemy import Connection, create_engine, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import ferryq
from tests.integrations.orm_sales import Sale, dead, url


def waiting(queue):
    return [letter.body for letter in queue.peek()]


OPENERS = {
    "session": Session,
    "connection": lambda engine: engine.connect(),
    "scoped": lambda engine: scoped_session(lambda: Session(engine)),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_every_way_of_sending_joins(engine, orders, opener):
    tx = OPENERS[opener](engine)
    for end, kept in ((tx.rollback, []), (tx.commit, [1, 2, 3, 4, 5])):
        orders.send(1, tx=tx)
        orders.send_many([2, 3], tx=tx)
        orders.request(4, tx=tx)
        with orders.session("basket", tx=tx) as basket:
            basket.send(5)
        end()
        assert waiting(orders) == kept
    tx.close()


def test_what_cannot_be_joined_is_refused(engine, orders, tmp_path):
    with pytest.raises(ferryq.ConfigError, match=r"engine\.begin"):
        orders.send(1, tx=engine)
    other = create_engine(f"sqlite:///{tmp_path}/other.db")
    with Session(other) as session, pytest.raises(ferryq.ConfigError, match="tx"):
        orders.send(1, tx=session)
    other.dispose()
    with Session(binds={Sale: engine}) as session:
        with pytest.raises(ferryq.ConfigError, match="bind_arguments"):
            orders.send(1, tx=session)
        orders.send(1, tx=session.connection(bind_arguments={"mapper": Sale}))
        session.commit()
    assert orders.stats().ready == 1
    with pytest.raises(ferryq.ConfigError, match="asend"):
        orders.send(1, tx=AsyncSession())


@pytest.mark.parametrize("opener", [AsyncSession, lambda engine: engine.connect()])
def test_asend_joins(database, orders, sold, opener):
    async def main():
        engine = create_async_engine(url(database, "sqlite+aiosqlite"))
        async with opener(engine) as tx:
            for item, end in (("lost", tx.rollback), ("kept", tx.commit)):
                await orders.asend(item, id=item, tx=tx)
                await tx.execute(text("insert into sales values (:item, 0)"), {"item": item})
                await end()
        await engine.dispose()

    asyncio.run(main())
    assert waiting(orders) == sold() == ["kept"]


def test_asend_joins_aiosqlite(sqlite_path):
    orders = ferryq.App(sqlite_path).queue("orders")

    async def main():
        async with aiosqlite.connect(sqlite_path) as tx:
            for item, end in (("lost", tx.rollback), ("kept", tx.commit)):
                await orders.asend(item, tx=tx)
                await end()

    asyncio.run(main())
    assert waiting(orders) == ["kept"]
    orders.app.close()


def test_asend_joins_psycopg_without_blocking_the_loop(postgres_url):
    orders = ferryq.App(postgres_url).queue("orders")
    orders.stats()

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_url) as tx:
            notices = []
            tx.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            await tx.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE)
            await orders.asend("lost", tx=tx)
            level = await tx.execute("show transaction_isolation")
            assert await level.fetchone() == ("serializable",)
            await tx.execute("do $$ begin raise notice 'heard'; end $$")
            assert notices == ["heard"]
            await tx.rollback()

            # Only a running loop can release this lock, and so let the sends finish.
            with psycopg.connect(postgres_url) as holder:
                holder.execute("lock table ferryq_messages")
                sends = [asyncio.create_task(orders.asend(n, tx=tx)) for n in range(3)]
                blocked = "select 1 from pg_locks where not granted"
                while not holder.execute(blocked).fetchall():
                    await asyncio.sleep(0.01)
            await asyncio.gather(*sends)
            await tx.commit()

            await tx.set_autocommit(True)
            await orders.asend(3, id="alone", tx=tx)
            assert sorted(waiting(orders)) == [0, 1, 2, 3]

    asyncio.run(main())
    orders.app.close()


def test_a_cancelled_asend_leaves_the_connection_usable(postgres_url):
    orders = ferryq.App(postgres_url).queue("orders")
    orders.stats()

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_url) as tx:
            with psycopg.connect(postgres_url) as holder:
                holder.execute("lock table ferryq_messages")
                send = asyncio.create_task(orders.asend(1, tx=tx))
                while not holder.execute("select 1 from pg_locks where not granted").fetchall():
                    await asyncio.sleep(0.01)
                send.cancel()
                for _ in range(10):  # turns of the loop, in which the cancellation arrives
                    await asyncio.sleep(0)
                assert not send.done()
            with pytest.raises(asyncio.CancelledError):
                await send
            await tx.rollback()

    asyncio.run(main())
    assert waiting(orders) == []
    orders.app.close()


def test_a_session_commits_with_the_batch(app, orders, sold):
    receipts = app.queue("receipts")

    @orders.transacted()
    def record(message, tx: "Session"):
        tx.add(Sale(item=message.body))
        receipts.send(message.body, tx=tx)

    orders.send_many(["a", "b", "c"])

    assert app.drain().commits == 1
    assert sold() == waiting(receipts) == ["a", "b", "c"]


def test_a_failed_flush_is_charged_to_its_message(app, orders, sold):
    @orders.transacted()
    def record(message, tx: Session):
        tx.add(Sale(item=message.body[0]))

    orders.send_many(["a1", "b1", "a2", "c1"])
    app.drain()

    assert (sold(), dead(orders)) == (["a", "b", "c"], ["a2"])
    assert orders.dead_letters()[0].reason.startswith("IntegrityError")


def test_a_message_does_not_see_stale_objects(app, orders, sql):
    sql("insert into sales values ('tea', 0)")
    held = []

    @orders.transacted("orm")
    def by_orm(message, tx: Session):
        held.append(sale := tx.get(Sale, "tea"))
        sale.count += 1

    @orders.transacted("core")
    def by_core(message, tx: Connection):
        tx.execute(text("update sales set count = count + 10"))

    orders.send_many(ferryq.Outgoing(0, kind=kind) for kind in ("orm", "core", "orm"))

    assert app.drain().commits == 1
    assert sql("select count from sales") == [(12,)]


@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "invalidate"])
@pytest.mark.parametrize("annotation", [Session, Connection])
def test_ending_the_transaction_is_noticed(app, orders, sold, ending, annotation):
    @orders.transacted()
    def record(message, tx: annotation):
        tx.execute(Sale.__table__.insert().values(item=message.body))
        if message.body == "b":
            with suppress(Exception):
                getattr(tx, ending)()

    orders.send_many(["a", "b", "c"])
    app.drain()

    assert (sold(), dead(orders)) == (["a", "c"], ["b"])
    assert orders.dead_letters()[0].reason.startswith("TransactionError")


def test_begin_nested_is_a_savepoint(app, orders, sold):
    @orders.transacted()
    def record(message, tx: Session):
        with suppress(IntegrityError), tx.begin_nested():
            tx.add(Sale(item=message.body))
        return len(tx.scalars(select(Sale).where(Sale.item.regexp_match("."))).all())

    counts = [orders.request(item) for item in "aab"]

    assert app.drain().commits == 1
    assert [count.result(5) for count in counts] == [1, 1, 2]
    assert sold() == ["a", "b"]


def test_a_send_rolls_back_with_the_savepoint_that_it_begins(app, orders):
    @orders.transacted()
    def record(message, tx: Session):
        with suppress(KeyError), tx.begin_nested():
            app.queue("mail").send("undone")
            raise KeyError

    orders.send("tea")
    assert (app.drain().handled, app.queue("mail").stats().ready) == (1, 0)


def test_autoflush_is_reset_between_messages(app, orders):
    found = []

    @orders.transacted()
    def record(message, tx: Session):
        found.append(tx.autoflush)
        tx.autoflush = False

    orders.send_many(["a", "b"])
    app.drain()
    assert found == [True, True]


@pytest.mark.parametrize(
    "annotation",
    [Session | None, "Session | None", Optional["Session"], NewType("Tx", Session)],
)
def test_a_session_is_found_inside_an_annotation(app, orders, sold, annotation):
    @orders.transacted()
    def record(message, tx: annotation):
        tx.add(Sale(item=message.body))

    orders.send("tea")
    assert (app.drain().handled, sold()) == (1, ["tea"])


@pytest.mark.parametrize(
    "annotation", [AsyncSession, "orm.Session", Session | Connection, sessionmaker()]
)
def test_an_unusable_annotation_is_refused(sqlite_path, annotation):
    app = ferryq.App(sqlite_path)

    @app.queue("orders").transacted()
    def record(message, tx: annotation): ...

    with pytest.raises(ferryq.ConfigError, match="Session"):
        app.drain()
