"""A repeated id is dropped, without an error."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferryq import Outgoing


def test_an_id_is_remembered_for_its_window_from_the_first_send(app, note, seen, advance):
    orders = app.queue("orders", dedupe_window=100)
    orders.handler()(note)
    for body in ("first", "at 60 s", "at 120 s"):
        assert orders.send(body, id="order-1") == "order-1"
        app.drain()
        advance(60)
    assert seen == ["first", "at 120 s"]


@pytest.mark.parametrize("window", [0, 10])
def test_an_id_that_is_still_in_the_queue_is_a_duplicate_past_its_window(app, advance, window):
    orders = app.queue("orders", dedupe_window=window)
    orders.send("first", id="1", delay=3600)
    generated = orders.send("second")
    advance(60)
    orders.send("repeat", id="1")
    orders.send("repeat", id=generated)
    assert (orders.stats().delayed, orders.stats().ready) == (1, 1)


def test_ids_are_scoped_to_a_queue(app):
    for name in "ab":
        app.queue(name).send("tea", id="1")
        assert app.queue(name).stats().ready == 1


def test_send_many_counts_duplicates_and_keeps_the_first(orders):
    orders.send("earlier", id="0")
    sent = orders.send_many(Outgoing(n, id=str(n % 3000)) for n in range(7000))
    assert (sent.sent, sent.duplicates) == (2999, 4001)
    assert [letter.body for letter in orders.peek(None)] == ["earlier", *range(1, 3000)]


def test_the_callers_transaction_stays_usable(app, orders, ledger):
    orders.send("first", id="1")
    with app.transaction() as tx:
        orders.send("repeat", id="1", tx=tx)
        ledger.write(tx, "still open")
    assert (ledger.items, orders.stats().ready) == (["still open"], 1)


def test_a_send_that_rolled_back_leaves_its_id_unused(app, orders):
    def abandon():
        with app.transaction():
            orders.send("lost", id="1")
            raise KeyError

    with pytest.raises(KeyError):
        abandon()
    orders.send("kept", id="1")
    assert [letter.body for letter in orders.peek()] == ["kept"]


@pytest.mark.parametrize("window", [0, 600])
def test_racing_senders_store_each_id_once(app, window):
    orders, together = app.queue("orders", dedupe_window=window), threading.Barrier(4, timeout=20)

    def race(sender):
        for n in range(15):
            together.wait()
            orders.send(sender, id=f"single {n}")
        together.wait()
        ids = range(300) if sender % 2 else reversed(range(300))
        return orders.send_many(Outgoing(sender, id=str(n)) for n in ids).sent

    with ThreadPoolExecutor(4) as senders:
        assert sum(senders.map(race, range(4))) == 300
    assert orders.stats().ready == 315


def test_a_retry_and_a_redrive_are_not_duplicates(app, seen):
    orders = app.queue("orders", attempts=2, retry_delay=0)
    orders.handler()(lambda message: seen.append(message.id) or 1 / 0)
    orders.send("tea", id="1")
    app.drain()
    orders.retry_dead()
    app.drain()
    assert seen == ["1"] * 4


@pytest.mark.needs("session")
def test_a_session_with_a_repeated_id_is_dropped_whole(orders):
    for _ in range(2):
        with orders.session("cart", id="checkout-1") as cart:
            cart.send("tea")
            cart.send("cake")
    assert orders.stats().ready == 2
