"""A failure of one row of the outbox, or of the broker, must not spread."""

import logging
import resource
import socket
import time
from contextlib import closing, suppress
from logging.handlers import BufferingHandler

import psycopg
import pytest

import ferryq
from ferryq.brokers import outbox, relay, relay_threads
from ferryq.brokers.errors import BrokerUnavailable
from ferryq.brokers.rabbitmq import connection
from ferryq.brokers.rabbitmq.broker import RabbitMQBroker
from tests.brokers.helpers import PatientApp
from tests.support import processes
from tests.support.proxy import Proxy
from tests.support.servers import LOOPBACK
from tests.support.waiting import wait_until


@pytest.fixture
def broker_kind():
    return "rabbitmq"


def relay_of(app, broker, kind=relay.Relay):
    return kind(app.store.database, app.store.access.catalog, broker)


def test_an_unexpected_error_costs_only_its_own_row(shop, postgres_url, rabbitmq):
    class Buggy(RabbitMQBroker):
        def publish(self, layout, envelopes):
            if any(each.body == b'"bad"' for each in envelopes):
                raise ZeroDivisionError
            super().publish(layout, envelopes)

    with psycopg.connect(postgres_url) as own:
        shop.orders.send_many(["before", "bad", "after"], tx=own)
    with closing(Buggy(rabbitmq.url, 1)) as broker:
        relay_of(shop.app, broker).step()
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == ["before", "after"]
    [letter] = shop.orders.dead_letters()
    assert letter.body == "bad"
    assert "ZeroDivisionError" in letter.reason


@pytest.mark.parametrize("stamp", ["null", "'{'"])
def test_a_damaged_row_becomes_a_dead_letter(shop, postgres_url, stamp):
    with psycopg.connect(postgres_url) as own:
        shop.orders.send_many([1, 2, 3], tx=own)
        own.execute(f"update ferryq_outbox set stamp = {stamp} where body = '2'")
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == [1, 3]
    assert [(it.body, it.reason) for it in shop.orders.dead_letters()] == [(2, outbox.DAMAGED)]


def test_a_workers_relay_outlives_an_unexpected_error(shop, postgres_url, broker, caplog):
    class FailingOnce(relay.Relay):
        def step(self):
            return super().step() if "division by zero" in caplog.text else 1 / 0

    with psycopg.connect(postgres_url) as own:
        shop.orders.send("tea", tx=own)
    thread = relay_threads.WorkerRelay(relay_of(shop.app, broker, FailingOnce))
    thread.start()
    thread.wake()
    wait_until(lambda: "division by zero" in caplog.text)
    thread.wake()
    wait_until(lambda: shop.rows == 0)
    thread.stop()
    assert shop.orders.stats().ready == 1


def test_a_send_does_not_wait_out_a_memory_alarm(rabbitmq, shop, proxied_app):
    rabbitmq.control("set_vm_memory_high_watermark", "0")
    try:
        wait_until(lambda: "memory" in rabbitmq.control("eval", "rabbit_alarm:get_alarms()."))
        began = time.monotonic()
        for body in ("first", "second"):
            proxied_app.queue(shop.orders.name).send(body, id=body)
        assert time.monotonic() - began < connection.ANSWER_SECONDS
        assert shop.rows == 2
    finally:
        rabbitmq.control("set_vm_memory_high_watermark", "0.4")
    wait_until(lambda: not shop.rows)  # The relay that was late goes on, and takes the second too.
    seen = []
    shop.orders.handler()(lambda message: seen.append(message.body))
    shop.app.drain()
    assert sorted(seen) == ["first", "second"]


def test_sends_to_a_mistyped_queue_become_dead_letters(shop):
    mistyped = shop.app.queue(f"{shop.orders.name}s")
    mistyped.send_many(["old"])
    shop.app.store.database.skew.seconds += relay.UNKNOWN_SECONDS
    mistyped.send_many(["new"])
    shop.orders.transacted()(shop.record)
    with shop.app.worker():
        [letter] = wait_until(mistyped.dead_letters)
    assert letter.body == "old"
    assert "ferryq provision" in letter.reason
    assert (mistyped.purge_dead(), shop.rows) == (1, 1)


def send_with_no_descriptor_to_spare(database, broker, name):
    logging.getLogger("ferryq").addHandler(log := BufferingHandler(100))
    with closing(PatientApp(database, broker=broker)) as app:
        app.queue(name).send_many(["first"])  # It reads every file that a send needs.
        app.store.carrier.broker.close()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, most))
        app.queue(name).send_many(["tea"])
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return log.buffer[0].getMessage()


def test_a_process_that_cannot_connect_blames_no_message(shop, postgres_url, rabbitmq):
    settings = postgres_url, rabbitmq.url, shop.orders.name
    warning = processes.call(send_with_no_descriptor_to_spare, *settings)
    assert "cannot open a connection to RabbitMQ" in warning
    assert shop.sql("select body from ferryq_outbox") == [(b'"tea"',)]
    assert shop.orders.dead_letters() == []


def relay_for_minutes(app, broker, minutes):
    for _ in range(3 * minutes):
        app.store.database.skew.seconds += outbox.LEASE
        with suppress(ferryq.Unavailable):
            while relay_of(app, broker).step():
                pass


def test_a_message_that_passes_for_an_outage_holds_up_nothing(shop, postgres_url, rabbitmq):
    class Picky(RabbitMQBroker):
        def publish(self, layout, envelopes):
            if any(each.body == b"60" for each in envelopes):
                raise BrokerUnavailable("please retry")
            super().publish(layout, envelopes)

    with psycopg.connect(postgres_url) as own:
        shop.orders.send_many(range(120), tx=own)
    with closing(Picky(rabbitmq.url, 1)) as broker:
        relay_for_minutes(shop.app, broker, 2)
    assert shop.sql("select body from ferryq_messages") == [(b"60",)]
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert sorted(shop.sales) == list(range(120))


def test_an_outage_moves_nothing_out_of_the_outbox(shop, postgres_url):
    with psycopg.connect(postgres_url) as own:
        shop.orders.send("tea", tx=own)
    with socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        down = RabbitMQBroker(f"amqp://{LOOPBACK}:{deaf.getsockname()[1]}", 0)
        relay_for_minutes(shop.app, down, 5)
    assert shop.sql("select body from ferryq_outbox") == [(b'"tea"',)]


def test_a_send_in_a_transaction_is_one_round_trip(shop, postgres_url):
    news = shop.app.topic(f"{shop.orders.name}-news")
    news.subscription("a").transacted()(shop.record)
    news.subscription("b").transacted()(shop.record)
    shop.orders.transacted()(shop.record)
    shop.app.provision()
    port = int(psycopg.conninfo.conninfo_to_dict(postgres_url)["port"])
    with (
        Proxy(port) as proxy,
        psycopg.connect(proxy.in_front_of(postgres_url), prepare_threshold=None) as tx,
    ):
        shop.orders.send("first", tx=tx)  # It checks the connection.
        proxy.round_trips = 0
        for to in (shop.orders, news):
            to.send("plain", tx=tx)
            to.send("named", tx=tx, id="1")
            to.send("repeat", tx=tx, id="1")
            to.send("later", tx=tx, delay=600)
            assert to.send_many([ferryq.Outgoing("new", id=id) for id in "12"], tx=tx) == (1, 1)
        assert proxy.round_trips == 10
    shop.app.drain()
    assert sorted(shop.sales) == sorted(["first", *["plain", "named", "new"] * 3])


def test_receipts_travel_with_a_batchs_writes(shop, postgres_url):
    """A receipt that another worker has yet to commit holds up the batch, but not its start."""
    called = []

    @shop.orders.transacted()
    def record(message, tx):
        called.append(message.body)
        shop.record(message, tx)

    contested = shop.orders.send("contested")
    shop.orders.send("after")
    with psycopg.connect(postgres_url) as rival:
        receipt = "insert into ferryq_receipts values (9e9, %s, ferryq_packed_token(%s))"
        rival.execute(receipt, [shop.orders.name, contested])
        with shop.app.worker():
            wait_until(lambda: "contested" in called)
            rival.commit()
            wait_until(lambda: shop.sales)
    assert (shop.sales, shop.rows) == (["after"], 0)
