"""A request's result is its handler's return value."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferryq
from tests.support.waiting import wait_until_woken


def test_the_result_is_the_return_value(app, orders, form):
    getattr(orders, form)()(lambda message, tx=None: message.body)
    values = [{"total": 3}, None, 0, "", b"\xff raw"]
    requests = [orders.request(value) for value in values]
    app.drain()
    assert [request.result(10) for request in requests] == values


def test_a_list_handler_answers_with_a_list(app, orders):
    orders.transacted_many()(lambda messages, tx: [message.body * 2 for message in messages])
    requests = [orders.request(n) for n in range(6)]
    app.drain()
    assert [request.result(10) for request in requests] == [0, 2, 4, 6, 8, 10]


def test_a_reply_commits_with_its_transaction(app, orders, seen):
    @orders.transacted()
    def count_runs(message, tx):
        seen.append(message.body)
        assert message.body == "innocent" or message.attempt > 1
        return seen.count(message.body)

    request = orders.request("innocent")
    orders.send("fails once")
    app.drain()
    assert request.result(10) == 2


def test_waiters_are_woken(app, orders, another_app):
    @orders.handler()
    def add_one(message):
        time.sleep(0.02)  # A reply that is there before its waiter needs no notification.
        return message.body + 1

    def exchange():
        results = callers.map(lambda n: client.request(n).result(20), range(8))
        assert list(results) == list(range(1, 9))

    client = another_app().queue("orders")
    with app.worker(), ThreadPoolExecutor(8) as callers:
        wait_until_woken(exchange)


def test_a_request_can_be_awaited(app, orders):
    @orders.handler()
    async def double(message):
        return message.body * 2

    async def main():
        async with app.worker():
            with pytest.raises(TimeoutError):
                await app.queue("unserved").request(0).aresult(0.01)
            return await asyncio.gather(*(orders.request(n) for n in range(3)))

    assert asyncio.run(main()) == [0, 2, 4]


def test_a_timeout_leaves_the_request_in_place(app, orders):
    orders.handler()(lambda message: "done")
    request = orders.request("tea")
    with pytest.raises(TimeoutError, match="is a worker running"):
        request.result(0.01)
    app.drain()
    assert request.result(10) == "done"


@pytest.mark.needs("cancel")
def test_a_request_that_dies_or_is_cancelled_raises_with_the_reason(app, form, advance):
    orders = app.queue("orders", attempts=2, retry_delay=0)

    @getattr(orders, form)()
    def fail(message, tx=None):
        if message.body == "unsendable":
            return object()
        raise ferryq.Reject("out of stock") if message.body == "reject" else KeyError("sku")

    requests = {
        "out of stock": orders.request("reject"),
        "KeyError": orders.request("raise"),
        "the reply": orders.request("unsendable"),
        "expired": orders.request("old", ttl=1),
        "cancelled": orders.request("unwanted"),
        "no subscription": app.topic("events").request("unheard"),
    }
    orders.cancel(requests["cancelled"].id)
    advance(2)
    app.drain()
    for reason, request in requests.items():
        with pytest.raises(ferryq.RequestFailed, match=reason):
            request.result(10)


def test_a_repeated_request_gets_the_first_ones_reply(app, orders):
    orders.handler()(lambda message: message.body)
    orders.request("first", id="1")
    app.drain()
    assert orders.request("repeat", id="1").result(10) == "first"


def test_waiting_inside_the_transaction_that_sent_it_raises(app, orders):
    orders.handler()(lambda message: "done")
    with app.transaction():
        request = orders.request("tea")
        with pytest.raises(ferryq.TransactionError, match="after the transaction"):
            request.result(10)
    app.drain()
    assert request.result(10) == "done"


def test_a_plain_handler_can_wait_for_another(app, orders):
    prices = app.queue("prices")
    prices.transacted()(lambda message, tx: 3)
    orders.handler()(lambda message: prices.request(message.body).result(20) * 2)
    with app.worker():
        assert orders.request("tea").result(20) == 6


@pytest.mark.parametrize("result", [[*"abcde"], {"a": 1}, "abc"])
def test_a_list_handlers_whole_result_goes_to_no_caller(app, result):
    orders = app.queue("orders", attempts=1)
    orders.transacted_many()(lambda messages, tx: result)
    requests = [orders.request(n) for n in range(3)]
    orders.send("asks for nothing")
    assert app.drain().handled == 1
    for request in requests:
        with pytest.raises(ferryq.RequestFailed, match="one value for each message"):
            request.result(10)


def test_a_failed_request_gets_its_reply_after_a_redrive(app, seen):
    orders = app.queue("orders", attempts=1)
    orders.transacted()(lambda message, tx: seen[0])
    request = orders.request("tea")
    app.drain()
    with pytest.raises(ferryq.RequestFailed, match="IndexError"):
        request.result(10)
    seen.append("in stock")
    orders.retry_dead()
    app.drain()
    assert request.result(10) == "in stock"
