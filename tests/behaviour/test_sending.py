"""Sending: the options, the refusals, and many at once."""

import asyncio
import math
import tracemalloc
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from queue import SimpleQueue

import pytest

import ferryq
from ferryq import Outgoing
from tests.support.waiting import wait_until_woken


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def test_a_handler_sees_what_was_sent(app, orders, form, seen):
    getattr(orders, form)()(lambda message, tx=None: seen.append(message))
    id = orders.send({"item": "tea"}, priority="high", kind="sale", properties={"region": "se"})
    app.drain()
    [message] = seen
    assert (message.id, message.body, message.kind) == (id, {"item": "tea"}, "sale")
    assert (message.priority, message.properties, message.attempt) == (10, {"region": "se"}, 1)
    assert (message.tenant, message.session, message.state) == (None, None, None)
    assert abs(datetime.now(UTC) - message.sent_at) < timedelta(minutes=1)


def test_bodies_come_back_unchanged(app, orders, note, seen):
    bodies = [None, False, 0, -1.5, 2**63, "", "\0\t\\N'å🙂", {"a": [{}]}, nested(200)]
    bodies += [b"", b"{}", bytes(range(256))]
    orders.transacted()(note)
    for body in bodies:
        orders.send(body)
    orders.send_many(bodies)
    app.drain()
    assert repr(seen) == repr(bodies * 2)


@pytest.mark.needs("tenant")
def test_names_are_data(app, seen):
    name = 'o\'; drop table ferryq_messages; -- %s :x ? \\ "å",{}\n'
    queue = app.queue(name)
    queue.handler(name)(lambda m: seen.append((m.id, m.kind, m.tenant, m.order_key)))
    options = {"kind": name, "tenant": name, "order_key": name}
    queue.send(1, id=name, **options)
    queue.send_many([Outgoing(2, id=name * 2), Outgoing(3, id="NULL")], **options)
    app.drain()
    assert seen == [(id, name, name, name) for id in (name, name * 2, "NULL")]


def test_a_body_of_the_largest_size_is_delivered(app, orders, seen):
    orders.transacted()(lambda message, tx: seen.append(len(message.body)))
    orders.send(bytes(16 * 2**20))
    app.drain()
    assert seen == [16 * 2**20]


def test_generated_ids_are_never_reused(app, orders, note):
    orders.transacted()(note)
    ids = set()
    for _ in range(3):
        ids |= {orders.send("tea"), orders.send("tea")}
        app.drain()
    assert len(ids) == 6


def test_what_cannot_be_sent_is_refused_in_one_line(orders):
    refusals = [
        ({"x": math.nan}, {}, "JSON lacks"),
        ([math.inf], {}, "JSON lacks"),
        ({1: "a"}, {}, "keys must be strings"),
        ({"tags": {"a"}}, {}, "holds a set"),
        ({"blob": b"a"}, {}, "holds a bytes"),
        (object(), {}, "cannot be sent as JSON"),
        ("\ud800", {}, "cannot be sent as JSON"),
        (nested(201), {}, "200 deep"),
        (nested(100_000), {}, "200 deep"),
        (bytes(16 * 2**20 + 1), {}, "16 MiB"),
        ("x" * 16 * 2**20, {}, "16 MiB"),
        (0, {"properties": {"x": "x" * 65_536}}, "64 KiB"),
        (0, {"properties": ["x"]}, "must be a mapping"),
        (0, {"properties": {"amount": Decimal(5)}}, "Decimal property"),
        (0, {"delay": 1e15}, "at most 1,000 years"),
        (0, {"priority": 101}, "-100 to 100"),
        (0, {"priority": "urgent"}, "-100 to 100"),
        (0, {"priority": True}, "-100 to 100"),
        (0, {"priorty": 1}, "did you mean 'priority'"),
        (0, {"delay": -1}, "zero or more seconds"),
        (0, {"ttl": math.nan}, "zero or more seconds"),
        (0, {"delay": 10, "ttl": 5}, "longer than delay"),
        (0, {"kind": "k" * 201}, "shorten it to 200"),
        (0, {"id": 7}, "non-empty string"),
        (0, {"order_key": "a\0"}, "NUL"),
    ]
    for body, options, complaint in refusals:
        with pytest.raises(ferryq.InvalidMessage, match=complaint) as refusal:
            orders.send(body, **options)
        assert "\n" not in str(refusal.value)
    assert orders.stats().ready == 0


def test_asend_is_sends_twin(app, orders, note, seen):
    async def send():
        return await asyncio.gather(*(orders.asend(n, id=str(n), priority=n) for n in range(3)))

    orders.handler()(note)
    assert asyncio.run(send()) == ["0", "1", "2"]
    app.drain()
    assert sorted(seen) == [0, 1, 2]


@pytest.mark.parametrize("delay", [120, timedelta(minutes=2)], ids=["seconds", "timedelta"])
def test_a_delayed_message_waits(app, orders, note, advance, delay):
    orders.handler()(note)
    orders.send("later", delay=delay)
    advance(60)
    assert (app.drain().handled, orders.stats().delayed) == (0, 1)
    advance(60)
    assert (orders.stats().ready, app.drain().handled) == (1, 1)


def test_a_worker_wakes_when_a_delay_ends(app, orders):
    waits = SimpleQueue()
    orders.handler()(lambda message: waits.put(datetime.now(UTC) - message.sent_at))

    def exchange():
        orders.send("soon", delay=0.1)
        assert waits.get(timeout=20) > timedelta(seconds=0.09)

    with app.worker():
        wait_until_woken(exchange)


def test_an_expired_message_is_a_dead_letter_that_can_be_redriven(app, orders, note, seen, advance):
    orders.transacted()(note)
    orders.send("stale", ttl=60)
    orders.send("fresh", ttl=600)
    advance(61)
    assert (app.drain().dead, seen) == (1, ["fresh"])
    assert "expired" in orders.dead_letters()[0].reason
    orders.retry_dead()
    app.drain()
    assert seen == ["fresh", "stale"]


def test_send_many_shares_options_and_an_item_overrides_them(app, orders, seen):
    orders.handler()(lambda message: seen.append((message.body, message.priority, message.kind)))
    sent = orders.send_many(iter(["a", Outgoing("b", priority=5)]), priority="low", kind="sale")
    assert (sent.sent, sent.duplicates) == (2, 0)
    assert orders.send_many([]).sent == 0
    app.drain()
    assert sorted(seen) == [("a", -10, "sale"), ("b", 5, "sale")]


def test_send_many_sends_all_or_nothing(orders):
    def failing():
        yield from range(20_000)
        raise KeyError

    with pytest.raises(KeyError):
        orders.send_many(failing())
    with pytest.raises(ferryq.InvalidMessage, match="item 20001"):
        orders.send_many([*range(20_000), math.nan])
    with pytest.raises(ferryq.InvalidMessage, match="one id for all"):
        orders.send_many(["a", "b"], id="shared")
    with pytest.raises(ferryq.InvalidMessage, match="use send"):
        orders.send_many({"item": "tea"})
    assert orders.stats().ready == 0


def test_send_many_runs_in_bounded_memory(orders):
    orders.send("opens the connection")
    tracemalloc.start()
    try:
        orders.send_many(bytes([n % 256]) * 50_000 for n in range(2000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000 * 2000 / 2


def test_a_slow_iterable_does_not_hold_the_write_lock(orders, ledger, sql):
    def items():
        yield from range(20_000)
        sql("insert into ledger (item) values ('meanwhile')")

    orders.send_many(items())
    assert ledger.items == ["meanwhile"]


def test_sends_awaited_together_each_get_their_own_id(app, orders, seen):
    async def send_all():
        sends = [asyncio.create_task(orders.asend(n)) for n in range(600)]
        sends.pop(7).cancel()
        with pytest.raises(ferryq.InvalidMessage):
            await orders.asend(float("nan"))
        return await asyncio.gather(*sends)

    orders.handler()(lambda message: seen.append((message.body, message.id)))
    ids = asyncio.run(send_all())
    app.drain()
    assert sorted(seen) == list(zip([*range(7), *range(8, 600)], ids, strict=True))


def test_each_of_the_sends_awaited_together_hears_of_a_failure(tmp_path):
    orders = ferryq.App(tmp_path / "missing" / "shop.db").queue("orders")

    async def send_all():
        return await asyncio.gather(*map(orders.asend, range(3)), return_exceptions=True)

    assert [type(error) for error in asyncio.run(send_all())] == [ferryq.StorageError] * 3
