"""A task is a function whose calls travel as messages."""

import asyncio
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import ferryq


@dataclass
class Order:
    id: int
    due: date


ORDER = Order(7, date(2030, 1, 2))


def test_arguments_and_results_keep_their_types(app, orders, seen):
    @orders.task()
    def bill(
        order: Order, tags: set[str], /, *sums: Decimal, note: str = "", **marks: bytes
    ) -> Order:
        seen.append((order, tags, sums, note, marks))
        return order

    @orders.task()
    async def count(words: list[str], start=1) -> dict[int, str]:
        return dict(enumerate(words, start))

    billed = bill.enqueue(ORDER, {"gift"}, Decimal("0.10"), Decimal(2), seal=b"\xff")
    counted = count.enqueue(words=["a", "b"])
    app.drain()
    assert seen == [(ORDER, {"gift"}, (Decimal("0.10"), Decimal(2)), "", {"seal": b"\xff"})]
    assert billed.result(10) == ORDER
    assert counted.result(10) == {1: "a", 2: "b"}


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        (["7"], {}, r"Expected `int`, got `str` - at `\$.order`"),
        ([], {}, "missing a required argument: 'order'"),
        ([7], {"colour": "red"}, "unexpected keyword argument 'colour'"),
        ([7], {"priority": "high"}, r"write ship.using\(priority=...\).enqueue"),
        ([7, {1, 2}], {}, "holds a set"),
        ([7, object()], {}, "cannot be sent as JSON"),
    ],
)
def test_wrong_arguments_are_refused_at_the_send(sqlite_path, args, kwargs, problem):
    @ferryq.App(sqlite_path).queue("orders").task()
    def ship(order: int, extra=None): ...

    with pytest.raises(ferryq.InvalidMessage, match=problem):
        ship.enqueue(*args, **kwargs)


def test_a_body_that_no_longer_fits_is_a_dead_letter(app, orders, seen):
    @orders.task("ship")
    def renamed(order: int):
        seen.append(order)

    orders.send({"order": 1}, kind="ship")
    orders.send({"order": 2, "express": True}, kind="ship")
    app.drain()
    assert seen == [1]
    assert "unknown field `express`" in orders.dead_letters()[0].reason


def test_a_direct_call_just_runs_it(app, orders):
    @orders.task()
    def attempt(offset: int):
        """Tell which attempt this is."""
        message = ferryq.current_message()
        return offset + (message.attempt if message else 0)

    job = attempt.enqueue(10)
    app.drain()
    assert (attempt(10), job.result(10)) == (10, 11)
    assert (attempt.name, attempt.__doc__) == ("attempt", "Tell which attempt this is.")


def test_transacted_tasks_share_a_commit_and_run_by_priority(app, orders, ledger):
    @orders.transacted_task()
    def book(tx, item: int):
        ledger.write(tx, item)
        return ferryq.current_message().batch_id

    jobs = [book.enqueue(item) for item in range(3)]
    assert book.using(priority="low").enqueue_many((item,) for item in (3, 4)).sent == 2
    app.drain()
    assert ledger.numbers == [0, 1, 2, 3, 4]
    if not app.store.carrier:  # A broker's deliveries come one by one.
        assert len({job.result(10) for job in jobs}) < len(jobs)


def test_a_failing_transacted_task_writes_once_with_its_own_attempts(app, orders, ledger):
    @orders.transacted_task(attempts=2, retry_on=ConnectionError)
    async def book(tx, item: str):
        await tx.execute(f"insert into ledger (item) values ({ledger.mark})", [item])
        if item == "always" or (item == "once" and ferryq.current_message().attempt == 1):
            raise ConnectionError(item)
        return item

    async def main():
        jobs = [await book.aenqueue(item) for item in ("never", "once", "always")]
        async with app.worker():
            return await asyncio.gather(*jobs, return_exceptions=True)

    *results, error = asyncio.run(main())
    assert (results, str(error)) == (["never", "once"], "ConnectionError: always")
    assert sorted(ledger.items) == ["never", "once"]
    assert orders.dead_letters()[0].attempt == 2


def test_an_enqueue_commits_or_rolls_back_with_its_transaction(app, orders, seen):
    remember = orders.task("remember")(lambda item: seen.append(item))

    @orders.transacted_task()
    def follow_up(tx, item):
        remember.enqueue(item)

    def enqueue_and_fail():
        with app.transaction():
            remember.enqueue("undone")
            raise KeyError

    with pytest.raises(KeyError):
        enqueue_and_fail()
    with app.transaction() as tx:
        follow_up.using(tx=tx).enqueue("kept")
    app.drain()
    assert seen == ["kept"]


def test_enqueue_many_sends_all_or_none(app, orders, seen):
    @orders.task()
    def ship(order: int):
        seen.append(order)

    with pytest.raises(ferryq.InvalidMessage, match=r"item 2: .* as \(value,\)"):
        ship.enqueue_many([(1,), 2])
    with pytest.raises(ferryq.InvalidMessage, match="one id for all"):
        ship.using(id="same").enqueue_many([(1,), (2,)])
    assert asyncio.run(ship.aenqueue_many([(3,), (4,)])).sent == 2
    app.drain()
    assert sorted(seen) == [3, 4]


def test_an_option_in_the_wrong_place_is_told_its_own(app_on, sqlite_path):
    app = app_on(sqlite_path)
    with pytest.raises(ferryq.ConfigError, match="'rate' is a setting of a queue"):
        app.queue("orders").task(rate="1/s")(lambda: None)
    with pytest.raises(ferryq.ConfigError, match="'retry_on' is a setting of a handler or a task"):
        app.queue("orders", retry_on=OSError)
    ship = app.queue("orders").task("ship")(lambda: None)
    with pytest.raises(ferryq.InvalidMessage, match=r"after must be an app.group\(\)"):
        ship.using(after=ship.enqueue()).enqueue()


def test_functions_that_cannot_be_tasks_are_refused(sqlite_path):
    queue = ferryq.App(sqlite_path).queue("orders")
    with pytest.raises(ferryq.ConfigError, match="must take tx first"):
        queue.transacted_task()(lambda: None)
    with pytest.raises(ferryq.ConfigError, match="must take tx first"):
        queue.transacted_task()(lambda order, tx: None)
    with pytest.raises(ferryq.ConfigError, match=r"must take \(message, tx\)"):
        queue.transacted()(lambda tx, message: None)
    with pytest.raises(ferryq.ConfigError, match="`yield`"):
        queue.task()(lambda: (yield))
    with pytest.raises(ferryq.ConfigError, match="call the decorator"):
        queue.task(print)
    queue.task("ship")(lambda: None)
    with pytest.raises(ferryq.ConfigError, match="already has a handler"):
        queue.task("ship")(lambda: None)


def test_a_typed_queue_checks_each_send_and_types_its_handlers(app, note, seen):
    orders = app.queue("orders", body=Order)
    orders.handler()(note)
    orders.task("ping")(lambda: seen.append("ping")).using(priority="low").enqueue()
    wrong = {"id": "7", "due": "2030-01-02"}

    def in_a_session():
        with orders.session("cart") as session:
            session.send(wrong)

    for send in (
        lambda: orders.send(wrong),
        lambda: app.queue("orders").request(wrong),
        lambda: orders.send_many([ORDER, ferryq.Outgoing(wrong)]),
        lambda: asyncio.run(orders.asend(wrong)),
        in_a_session,
    ):
        with pytest.raises(ferryq.InvalidMessage, match=r"takes Order.*Expected `int`"):
            send()
    orders.send(ORDER)
    app.drain()
    assert sorted(seen, key=str) == [ORDER, "ping"]


def test_a_broker_refuses_a_status_only_until_there_is_an_outcome(app):
    orders = app.queue("orders", keep_results="1h")
    orders.transacted()(lambda message, tx: message.body)
    job, id = orders.task("ship")(lambda: "shipped").enqueue(), orders.send("packed")
    if app.store.carrier:
        with pytest.raises(ferryq.ConfigError, match="cannot support job status"):
            job.status()
    app.drain()
    assert [job.status().result, orders.job(id).result(10)] == ["shipped", "packed"]
