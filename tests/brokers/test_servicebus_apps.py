"""Apps on Service Bus, through the real SDK."""

import ctypes
import runpy
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from azure.core.exceptions import ResourceNotFoundError
from azure.servicebus.management import ServiceBusAdministrationClient

import ferryq
from ferryq.brokers import outbox
from ferryq.brokers.errors import BrokerUnavailable
from ferryq.brokers.layout import QueueLayout, TopicLayout
from ferryq.brokers.servicebus import sdk
from tests.brokers.helpers import wait_for_its_relay
from tests.support.waiting import wait_until


@pytest.fixture
def broker_kind():
    return "servicebus"


def test_a_lock_that_is_lost_in_mid_batch_doubles_nothing(servicebus, shop, open_app):
    started, redelivered = threading.Event(), threading.Event()

    @shop.orders.transacted()
    def slow(message, tx):
        started.set()
        assert redelivered.wait(20)
        shop.record(message, tx)

    other = open_app()
    other.queue(shop.orders.name).transacted()(shop.record)
    shop.orders.send_many(range(10))
    with shop.app.worker() as first:
        assert started.wait(20)
        with other.worker() as second:
            servicebus.lose_locks()
            redelivered.set()
            wait_until(lambda: len(shop.sales) >= 10 and not shop.orders.stats().by_priority)
    assert sorted(shop.sales) == list(range(10))
    assert first.report.failed == second.report.failed == 0
    assert servicebus.dead_letters(shop.orders.name) == 0


def test_throttling_is_waited_out(servicebus, shop):
    shop.orders.transacted()(shop.record)
    for send in (lambda: shop.orders.send(0), lambda: shop.orders.send_many([1, 2])):
        servicebus.throttle(3)
        send()
        assert servicebus.throttle(0) == 0
    assert shop.rows == 0
    shop.app.drain()
    assert shop.sales == [0, 1, 2]


def test_an_oversized_batch_is_split(shop):
    bodies = [str(n) * 100_000 for n in range(8)]
    shop.orders.send_many(bodies)
    assert shop.rows == 0
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == bodies


def test_an_oversized_message_is_refused_or_else_a_dead_letter(shop):
    huge = "x" * 2_000_000
    with pytest.raises(ferryq.InvalidMessage, match="send a reference"):
        shop.orders.send(huge)
    shop.orders.send_many(["before", huge, "after"])
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == ["before", "after"]
    [letter] = shop.orders.dead_letters()
    assert letter.body == huge
    assert "send a reference" in letter.reason


def test_a_topic_routes_by_the_namespaces_rules(shop, scratch_name, caplog):
    events, seen = shop.app.topic(f"{scratch_name}-events"), []

    def subscribe(name, filter):
        subscription = events.subscription(name, filter)
        subscription.handler()(lambda message: seen.append((name, message.body)))
        return subscription

    large = subscribe("large", "amount > 100")
    shop.app.provision()
    events.send(1, properties={"amount": 250}, id="one")
    events.send(1, properties={"amount": 250}, id="one")
    assert (large.stats().ready, shop.rows) == (1, 0)
    events.send("unmatched")
    assert [letter.body for letter in events.dead_letters()] == ["unmatched"]

    subscribe("vip", {"vip": True})
    events.send(2, properties={"amount": 250, "vip": True})
    assert "stay in the database until `ferryq provision`" in caplog.text
    shop.app.provision()
    shop.app.drain()
    assert sorted(seen) == [("large", 1), ("large", 2), ("vip", 2)]

    assert events.unsubscribe("vip")
    events.send(3, properties={"amount": 250, "vip": True})
    assert (large.stats().ready, shop.rows) == (1, 1)
    events.subscription("large", priority_rules={"vip = TRUE": 5})
    with pytest.raises(ferryq.ConfigError, match="priority_rules on a subscription"):
        shop.app.drain()


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_the_priority_queue_example_needs_only_the_broker_setting(
    broker_setting, broker, database, sql, monkeypatch, caplog, request
):
    monkeypatch.setenv("FERRYQ_DATABASE", database)
    monkeypatch.setenv("FERRYQ_BROKER", broker_setting)
    admin = ServiceBusAdministrationClient.from_connection_string(broker_setting)
    with admin, suppress(ResourceNotFoundError):
        admin.get_topic("messages")
        pytest.skip("the namespace has a topic named messages, which this test would delete")
    request.addfinalizer(lambda: broker.delete(TopicLayout("messages")))
    example = runpy.run_path(Path(__file__).parents[2] / "examples/priority_queue.py")
    with closing(example["app"]) as app:
        clock = app.store.database
        clock.skew.seconds -= clock.now() % 30  # as far as can be from the timer's next round
        assert app.provision() == ["messages/highPriority", "messages/lowPriority"]
        app.around_send(wait_for_its_relay)
        example["send_round"]()
        assert (example["high"].stats().ready, example["low"].stats().ready) == (10, 10)
        assert sql("select count(*) from ferryq_messages") == [(0,)]
        app.drain()
    handled = [line.split(" priority ")[0] for line in caplog.messages if " handled: " in line]
    assert handled[:10] == ["highPriority handled: High"] * 10
    assert handled.count("lowPriority handled: Low") >= 10


def test_a_filter_on_a_property_that_rules_cannot_see_loses_nothing(open_app, scratch_name):
    app, seen = open_app(), []
    topic = app.topic(scratch_name)
    topic.subscription("tagged", "EXISTS(tags)").handler()(lambda it: seen.append(it.body))
    app.provision()
    topic.send("list", properties={"tags": ["new"]})
    topic.send("text", properties={"tags": "new"})
    app.drain()
    assert sorted(seen) == ["list", "text"]


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1, 2**63 - 1])
def test_rules_see_a_long_integer(shop, scratch_name, number):
    topic, seen = shop.app.topic(f"{scratch_name}-events"), []
    topic.subscription("exact", {"at": number}).handler()(lambda it: seen.append(it.properties))
    shop.app.provision()
    topic.send("direct", properties={"at": number})
    topic.send_many(["relayed"], properties={"at": number})
    assert shop.rows == 0
    shop.app.drain()
    assert seen == [{"at": number}] * 2


def test_an_error_of_the_sdks_transport_is_no_messages_fault(shop, proxied_app, broker_proxy):
    with pytest.raises(BrokerUnavailable), sdk.translated("orders"):
        raise ConnectionResetError
    broker_proxy.cut_at(b'"tea"', delivered=False)
    proxied_app.queue(shop.orders.name).send_many(["tea"])
    wait_until(lambda: broker_proxy.cuts)
    shop.app.store.database.skew.seconds += outbox.LEASE
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert (shop.sales, shop.rows) == (["tea"], 0)


def test_priority_stays_strict_when_each_settlement_takes_a_round_trip(servicebus, shop):
    servicebus.slow_down(settlement_seconds=0.025)
    shop.orders.transacted(batch=50)(shop.record)
    shop.orders.send_many(["low"] * 5, priority="low")
    shop.orders.send_many(["high"] * 350, priority="high")
    shop.app.drain()
    assert shop.sales == ["high"] * 350 + ["low"] * 5


def test_priority_stays_strict_when_a_long_call_holds_the_gil(servicebus, shop):
    def hold_the_gil():
        while not drained.wait(0.3):
            ctypes.PyDLL(None).usleep(600_000)

    servicebus.slow_down(settlement_seconds=0.1)
    shop.orders.transacted(batch=10)(shop.record)
    shop.orders.send_many(["low"] * 5, priority="low")
    shop.orders.send_many(["high"] * 200, priority="high")
    drained, holder = threading.Event(), threading.Thread(target=hold_the_gil)
    with shop.app.worker(concurrency=1):
        wait_until(lambda: shop.sales)
        holder.start()
        try:
            wait_until(lambda: len(shop.sales) == 205)
        finally:
            drained.set()
            holder.join()
    assert shop.sales == ["high"] * 200 + ["low"] * 5


def test_an_id_that_is_too_long_is_refused_at_the_send(shop):
    with pytest.raises(ferryq.InvalidMessage, match="128 characters"):
        shop.orders.send(1, id="x" * 129)
    with pytest.raises(ferryq.InvalidMessage, match="128 characters"):
        shop.orders.send_many([1, ferryq.Outgoing(2, id="x" * 129)])
    assert (shop.rows, shop.orders.stats().ready) == (0, 0)


@pytest.mark.parametrize("step", [1, -1], ids=["queue first", "topic first"])
def test_a_name_of_the_other_kind_is_refused_and_is_no_outage(
    broker, provision, scratch_name, step
):
    first, second = [QueueLayout(scratch_name, {"normal": 0}), TopicLayout(scratch_name)][::step]
    provision(first)
    with pytest.raises(ferryq.ConfigError, match="both a queue and a topic"):
        broker.provision([second])
