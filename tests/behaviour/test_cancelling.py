"""Cancelling stops a job even while it runs, and it is never retried."""

import asyncio
import threading
from time import sleep

import pytest

import ferryq
from tests.support.waiting import wait_until, wait_until_woken

pytestmark = pytest.mark.needs("cancel")


@pytest.fixture
def started():
    return threading.Event()


@pytest.fixture
def finish():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def cancel(another_app, started):
    """Cancels a job as another process would, once its handler has started."""

    def once_started(job):
        assert started.wait(60)
        assert another_app().queue(job.queue).job(job.id).cancel()
        assert job.status().state == "cancelled"

    return once_started


def test_a_checkpoint_raises(app, orders, started, cancel, stored, seen):
    @orders.task()
    def crawl():
        try:
            while True:
                ferryq.current_message().checkpoint()
                started.set()
                sleep(0.005)
        except BaseException as error:
            seen.append(type(error))
            raise

    def exchange():
        started.clear()
        jobs.append(crawl.enqueue())
        cancel(jobs[-1])
        wait_until(lambda: not stored())

    jobs = []
    with app.worker() as worker:
        wait_until_woken(exchange)
    assert (seen, worker.report.failed, worker.report.dead) == (
        [ferryq.Cancelled] * len(jobs),
        0,
        0,
    )
    with pytest.raises(ferryq.Cancelled):
        jobs[0].result(10)
    assert not jobs[0].cancel()


def test_a_checkpoint_that_saves_needs_no_notification(app, orders, seen):
    @orders.handler()
    def give_up(message):
        seen.append(orders.cancel(message.id))
        seen.append(orders.cancel(message.id, running=True))
        message.checkpoint("half")
        seen.append("went on")

    orders.send(0)
    app.drain()
    assert seen == [False, True]


def test_a_heartbeat_finds_a_cancel_whose_notification_was_lost(app, orders, started, sql, stored):
    @orders.task()
    async def hang():
        started.set()
        await asyncio.Event().wait()

    hang.enqueue()
    with app.worker():
        assert started.wait(60)
        sql("update ferryq_messages set claim = -claim")
        wait_until(lambda: not stored())


def test_an_async_task_is_cancelled_and_the_next_is_not(app, orders, started, cancel, seen):
    @orders.task()
    async def wait(seconds: float):
        started.set()
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            seen.append(seconds)
            raise

    slow, quick = wait.enqueue(600), wait.enqueue(0.01)
    with app.worker(concurrency=1):
        cancel(slow)
        quick.result(60)
    assert (seen, quick.status().attempt) == ([600], 1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_handler_that_goes_on_keeps_its_key_and_changes_nothing(
    app, orders, started, finish, cancel, stored, seen, fails
):
    @orders.task()
    def work(name: str):
        seen.append(name)
        started.set()
        finish.wait(60)
        assert not (fails and name == "first")

    first, second = (work.using(order_key="k").enqueue(name) for name in ("first", "second"))
    with app.worker():
        cancel(first)
        assert (seen, stored()) == (["first"], 2)
        finish.set()
        second.result(60)
    assert (seen, first.status().state, stored()) == (["first", "second"], "cancelled", 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_transacted_task_never_commits_and_its_neighbours_are_not_charged(
    app, orders, ledger, started, finish, cancel, stored, is_async
):
    def book(tx, item: int):
        ledger.write(tx, item)
        if item == 1:
            started.set()
            finish.wait(60)

    async def book_async(tx, item: int):
        await tx.execute(f"insert into ledger (item) values ({ledger.mark})", [str(item)])
        if item == 1:
            started.set()
            await asyncio.Event().wait()

    task = orders.transacted_task()(book_async if is_async else book)
    before, doomed, after = map(task.enqueue, range(3))
    with app.worker():
        cancel(doomed)
        finish.set()
        wait_until(lambda: not stored())
    assert ledger.numbers == [0, 2]
    assert [job.status().attempt for job in (before, after)] == [1, 1]


def test_a_handler_cannot_cancel_a_message_of_its_own_batch(app, orders, ledger, seen):
    @orders.transacted()
    def cancel_itself(message, tx):
        ledger.write(tx, message.body)
        seen.append(orders.cancel(message.id, running=True))

    orders.send(1)
    app.drain()
    assert (seen, ledger.numbers) == ([False], [1])


def test_a_cancel_rolls_back_with_its_transaction(app, orders):
    job = orders.task("ship")(lambda: "shipped").enqueue()

    def cancel_and_fail():
        with app.transaction():
            assert job.cancel()
            raise KeyError

    with pytest.raises(KeyError):
        cancel_and_fail()
    app.drain()
    assert job.result(10) == "shipped"


def test_a_cancelled_job_does_not_return_when_its_worker_dies(app, spawn, advance, stored, seen):
    orders = app.queue("orders", keep_results="1d")
    worker = spawn(
        """
        orders.handler()(lambda message: print("started") or input())
        app.worker().run()
        """
    )
    job = orders.job(orders.send("first", id="report"))
    assert worker.stdout.readline() == "started\n"
    assert job.cancel()
    worker.kill()
    worker.wait()
    orders.send("second", id="report")
    orders.handler()(lambda message: seen.append(message.body))
    advance(600)
    with app.worker():
        wait_until(lambda: not stored())
    assert seen == ["second"]


def test_a_group_counts_a_cancelled_member_once_its_handler_has_stopped(
    app, orders, started, finish, cancel
):
    work = orders.task("work")(lambda: started.set() or finish.wait(60))

    @orders.task()
    def report():
        after = ferryq.current_message().after
        return [finish.is_set(), after.done, after.cancelled]

    with app.group() as group:
        member, last = work.using(group=group).enqueue(), report.using(after=group).enqueue()
    with app.worker():
        cancel(member)
        finish.set()
        assert last.result(60) == [True, 0, 1]


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_cancelled_job_is_neither_handled_nor_failed(
    app, orders, started, finish, cancel, stored, divisor
):
    @orders.task(attempts=1)
    def divide():
        started.set()
        finish.wait(60)
        return 1 / divisor

    with app.worker() as worker:
        cancel(divide.enqueue())
        finish.set()
        wait_until(lambda: not stored())
    assert (worker.report.handled, worker.report.failed, worker.report.dead) == (0, 0, 0)
