"""Transacted handlers that are `async def`, and whose `tx` is SQLAlchemy's."""

import asyncio
import threading
from contextlib import suppress

import pytest
import sqlmodel.ext.asyncio.session
from sqlalchemy import func, insert, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import ferryq


class Base(DeclarativeBase):
    pass


class Thing(Base):
    __tablename__ = "things"
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@pytest.fixture
def jobs(app, sql):
    sql("create table things (n integer primary key)")
    return app.queue("jobs", attempts=1)


@pytest.fixture
def outcome(app, jobs, sql):
    """Handles the bodies, and gives the things that were stored and the bodies that died."""

    def run(*bodies):
        jobs.send_many(bodies)
        app.drain()
        stored = [n for (n,) in sql("select n from things order by n")]
        return stored, [dead.body for dead in jobs.dead_letters()]

    return run


@pytest.mark.parametrize("cls", [AsyncSession, sqlmodel.ext.asyncio.session.AsyncSession])
def test_a_session_is_flushed_into_the_batch_with_its_sends(app, jobs, outcome, cls):
    later, sent = app.queue("later"), []
    later.handler()(lambda message: sent.append(message.body))

    @jobs.transacted()
    async def handle(message, tx: cls):
        assert isinstance(tx, cls)
        await later.asend(message.body, tx=tx)
        tx.add(Thing(n=message.body % 100))

    assert outcome(1, 101, 2) == ([1, 2], [101])
    assert sorted(sent) == [1, 2]


@pytest.mark.parametrize("cls", [AsyncSession, AsyncConnection])
def test_reads_streams_and_savepoints(jobs, outcome, cls):
    @jobs.transacted()
    async def handle(message, tx: cls):
        await tx.execute(insert(Thing).values(n=0))
        assert (await tx.execute(update(Thing).values(n=1))).rowcount == 1
        with pytest.raises(IntegrityError):
            async with tx.begin_nested():
                await tx.execute(insert(Thing), [{"n": 2}, {"n": 1}])
        assert await asyncio.ensure_future(tx.scalar(select(func.count(Thing.n)))) == 1
        assert [n async for n in await tx.stream_scalars(select(Thing.n))] == [1]
        await tx.run_sync(lambda blocking: blocking.execute(insert(Thing).values(n=3)))

    assert outcome(0) == ([1, 3], [])


@pytest.mark.parametrize("cls", [AsyncSession, AsyncConnection])
def test_an_insert_is_pipelined_on_postgres_and_replayed_if_it_fails(app, jobs, outcome, cls):
    seen = []

    @jobs.transacted()
    async def handle(message, tx: cls):
        try:
            await tx.execute(insert(Thing).values(n=message.body % 100))
        except IntegrityError:
            seen.append("refused")
            raise
        if message.body == 101:
            seen.append("went on")

    assert outcome(1, 101, 2) == ([1, 2], [101])
    on_postgres = app.store.database.dialect == "postgres"
    assert (seen[0], seen[-1]) == ("went on" if on_postgres else "refused", "refused")


def test_an_insert_whose_answer_is_asked_for_gets_it(jobs, outcome):
    pytest.importorskip("sqlalchemy", "2.0.28")  # It added preserve_rowcount.

    @jobs.transacted()
    async def handle(message, tx: AsyncSession):
        assert await tx.scalar(insert(Thing).values(n=1).returning(Thing.n)) == 1
        counted = insert(Thing).values(n=2).execution_options(preserve_rowcount=True)
        assert (await tx.execute(counted)).rowcount == 1

    assert outcome(0) == ([1, 2], [])


@pytest.mark.parametrize("cls", [AsyncSession, AsyncConnection])
@pytest.mark.parametrize("end", ["commit", "rollback", "close"])
def test_a_handler_cannot_end_the_transaction(jobs, outcome, cls, end):
    @jobs.transacted()
    async def handle(message, tx: cls):
        await tx.execute(insert(Thing).values(n=message.body))
        if message.body == 1:
            with suppress(Exception):
                await getattr(tx, end)()

    assert outcome(0, 1, 2) == ([0, 2], [1])


def test_a_kept_session_is_refused(jobs, outcome):
    kept = []

    @jobs.transacted()
    async def handle(message, tx: AsyncSession):
        for old in kept:
            with pytest.raises(ferryq.TransactionError, match="has ended"):
                old.add(Thing(n=9))
            with pytest.raises(ferryq.TransactionError, match="has ended"):
                await old.execute(insert(Thing).values(n=9))
        kept.append(tx)
        tx.add(Thing(n=message.body))

    assert outcome(0, 1) == ([0, 1], [])


def test_a_timeout_cancels_the_handler(jobs, outcome):
    cancelled = threading.Event()

    @jobs.transacted(timeout=1)
    async def handle(message, tx: AsyncSession):
        tx.add(Thing(n=message.body))
        await tx.flush()
        if message.body == 1:
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

    assert outcome(0, 1, 2) == ([0, 2], [1])
    assert cancelled.wait(10)


def blocking(message, tx: AsyncSession): ...
async def awaited(message, tx: Session): ...


@pytest.mark.parametrize(
    ("handler", "fix"), [(blocking, "a Session"), (awaited, "an AsyncSession")]
)
def test_a_tx_of_the_other_sort_is_refused(app, jobs, handler, fix):
    jobs.transacted()(handler)
    with pytest.raises(ferryq.ConfigError, match=f"can be {fix}"):
        app.drain()
