"""What Service Bus limits, drops and charges for, as the stand-in has been taught it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.exceptions import ServiceBusError
from azure.servicebus.management import ServiceBusAdministrationClient

import ferryq
from ferryq.brokers.layout import QueueLayout, TopicLayout
from tests.brokers.helpers import PatientApp, bodies, envelope, envelopes
from tests.support.waiting import wait_until

ONE_LEVEL = {"normal": 0}


@pytest.fixture
def broker_kind():
    return "servicebus"


@pytest.fixture
def admin(servicebus):
    with ServiceBusAdministrationClient.from_connection_string(servicebus.connection_string) as it:
        yield it


@pytest.fixture
def app(servicebus, sqlite_path):
    with closing(PatientApp(sqlite_path, broker=servicebus.connection_string)) as app:
        yield app


def send_with_the_sdk(servicebus, entity, message):
    client = ServiceBusClient.from_connection_string(servicebus.connection_string, retry_total=0)
    with client.get_queue_sender(entity) as sender:
        sender.send_messages(message)


def test_oversized_properties_are_refused_at_the_send(servicebus, app):
    orders = app.queue("orders", levels=ONE_LEVEL)
    app.provision()
    oversized = ServiceBusMessage("1", application_properties={"note": "x" * 33_000})
    with pytest.raises(ServiceBusError, match="please retry"):
        send_with_the_sdk(servicebus, "orders", oversized)
    many = {f"{n:04}": 0 for n in range(3000)}
    for properties in ({"note": "x" * 33_000}, {"note": "é" * 17_000}, many):
        with pytest.raises(ferryq.InvalidMessage, match="into the body"):
            orders.send(1, properties=properties)
        with pytest.raises(ferryq.InvalidMessage, match="into the body"):
            orders.send_many([1, ferryq.Outgoing(2, properties=properties)])
    orders.send_many([3], properties={"note": "x" * 30_000})
    assert [body for _, body in servicebus.peek("orders")] == [b"3"]


def test_a_subscription_that_joins_a_live_topic_gets_only_what_it_matches(servicebus, provision):
    provision(TopicLayout("events", subscriptions={"audit": None}))
    for region in ("<se> & 'å'", "pl"):
        servicebus.keep_sending("events", {"region": region})
    filters = {"audit": None, "sweden": {"region": "<se> & 'å'"}}
    provision(TopicLayout("events", subscriptions=filters))
    levels = ("sweden.high", "sweden", "sweden.low")
    arrived = [message for level in levels for message in servicebus.peek(f"events/{level}")]
    assert {properties["region"] for properties, _ in arrived} == {"<se> & 'å'"}
    assert len({body for _, body in arrived}) == len(arrived)


PARTITIONED_BY_ID = {"enable_partitioning": True, "requires_duplicate_detection": True}


@pytest.mark.parametrize(
    ("kind", "settings", "why"),
    [
        ("queue", {"requires_session": True}, "'orders' requires sessions"),
        ("queue", PARTITIONED_BY_ID, "'orders' has partitioning with duplicate detection"),
        ("queue", {"forward_to": "archive"}, "'orders' forwards"),
        ("queue", {"status": "SendDisabled"}, "'orders' has the status SendDisabled"),
        ("topic", PARTITIONED_BY_ID, "'orders' has partitioning with duplicate detection"),
        ("subscription", {"requires_session": True}, "'orders/audit' requires sessions"),
    ],
)
def test_provision_refuses_an_entity_that_cannot_work(admin, broker, kind, settings, why):
    if kind == "subscription":
        admin.create_topic("orders")
        admin.create_subscription("orders", "audit", **settings)
    else:
        getattr(admin, f"create_{kind}")("orders", **settings)
    topic = TopicLayout("orders", ONE_LEVEL, {"audit": None})
    with pytest.raises(ferryq.ConfigError, match=why):
        broker.provision([QueueLayout("orders", ONE_LEVEL) if kind == "queue" else topic])


def test_provision_mends_entities_that_would_drop_messages(servicebus, admin, broker, caplog):
    lossy = {"default_message_time_to_live": "P14D", "auto_delete_on_idle": "PT5M"}
    admin.create_queue("orders", enable_express=True, **lossy)
    admin.create_topic("events", **lossy)
    admin.create_subscription("events", "audit", **lossy)
    layouts = [QueueLayout("orders", ONE_LEVEL), TopicLayout("events", ONE_LEVEL, {"audit": None})]
    broker.provision(layouts)
    for layout, entity in zip(layouts, ("orders", "events/audit"), strict=True):
        broker.publish(layout, envelopes([1]))
        servicebus.expire(entity)
        assert servicebus.dead_letters(entity) == 1
        assert f"{entity}: a message that outlasts its time to live of 14 days" in caplog.text
    queue, subscription = admin.get_queue("orders"), admin.get_subscription("events", "audit")
    assert not queue.enable_express
    for entity in (queue, admin.get_topic("events"), subscription):
        assert entity.auto_delete_on_idle > timedelta(days=1_000_000)


def test_premium_takes_a_message_that_no_batch_holds(servicebus, admin, broker, provision, consume):
    servicebus.set_premium()
    admin.create_queue("limited", max_message_size_in_kilobytes=2048)
    limited, roomy = (provision(QueueLayout(name, ONE_LEVEL)) for name in ("limited", "roomy"))
    sent = [envelope("before"), envelope(bytes(range(256)) * 20_000), envelope("after")]
    broker.publish(roomy, sent)
    assert [delivery.envelope for delivery in consume(roomy).drain(3)] == sent
    with pytest.raises(ferryq.InvalidMessage, match="too large for 'limited'"):
        broker.publish(limited, sent[1:])
    broker.publish(limited, sent[2:])
    assert servicebus.depth("limited") == 1


def test_a_nearly_full_batch_is_not_refused(servicebus, broker, provision):
    orders = provision(QueueLayout("orders", ONE_LEVEL))
    sizes = range(124 * 1024, 128 * 1024, 256)
    for size in sizes:
        broker.publish(orders, [envelope(bytes(128 * 1024), id="🚢" * 128), envelope(bytes(size))])
    assert servicebus.depth("orders") == 2 * len(sizes)


def test_standard_takes_a_message_just_within_its_limit(servicebus, broker, provision):
    orders = provision(QueueLayout("orders", ONE_LEVEL))
    broker.publish(orders, [envelope(bytes(256 * 1024 - 400))])
    assert servicebus.depth("orders") == 1


def test_a_message_that_premium_refuses_has_no_other_published_twice(servicebus, admin, app):
    servicebus.set_premium()
    admin.create_queue("orders", max_message_size_in_kilobytes=2048)
    orders = app.queue("orders", levels=ONE_LEVEL)
    app.provision()
    orders.send_many([1, 2, 3, 4, 5, bytes(2**22), 6])
    assert b"".join(body for _, body in servicebus.peek("orders")) == b"123456"
    assert len(list(orders.dead_letters())) == 1


def test_rules_see_the_addressing_fields_whoever_sends(servicebus, app):
    events, seen = app.topic("events", levels=ONE_LEVEL), []
    addressed = {"sys.CorrelationId": "7", "sys.To": "billing", "sys.ReplyTo": "shop"}
    events.subscription("billing", addressed).handler()(lambda it: seen.append(it.properties))
    app.provision()
    events.send("ours", properties=addressed)
    theirs = [
        ServiceBusMessage("theirs", correlation_id="7", to=to, reply_to="shop")
        for to in ("billing", "elsewhere")
    ]
    send_with_the_sdk(servicebus, "events", theirs)
    with pytest.raises(ferryq.InvalidMessage, match="must be text"):
        app.queue("orders").send(1, properties={"sys.To": 7})
    assert servicebus.depth("events/billing") == 2
    app.drain()
    assert seen == [addressed] * 2


def test_settlements_are_overlapped(servicebus, broker, queue, consume):
    broker.publish(queue, envelopes(range(100)))
    inbox = consume(queue)
    servicebus.slow_down(settlement_seconds=600)
    inbox.consumer.complete(inbox.take(100))
    wait_until(lambda: servicebus.settlements_under_way() == 100)
    servicebus.slow_down(settlement_seconds=0)
    wait_until(lambda: servicebus.depth(queue.name) == 0)


def test_order_holds_when_receives_end_before_their_messages_have_come(
    servicebus, broker, queue, consume
):
    servicebus.slow_down(settlement_seconds=0.3, deliveries_a_tick=5)
    broker.publish(queue, envelopes(range(100)))
    inbox, taken = consume(queue), []
    while len(taken) < 100:
        taken += inbox.take(20)
        inbox.consumer.complete(taken[-20:])
    assert bodies(taken) == list(range(100))


def test_what_sends_cost_in_credits(servicebus, app):
    orders, events = app.queue("orders"), app.topic("events")
    events.subscription("audit")
    events.subscription("urgent", "Priority = 'High'")
    app.provision()
    servicebus.credits()
    orders.send_many(range(5))
    assert servicebus.credits() == 5
    events.send(1)
    assert servicebus.credits() == 1 + 3 + 1


def test_a_drain_that_waits_for_another_worker_asks_ever_less_often(servicebus, app, consume):
    orders = app.queue("orders", levels=ONE_LEVEL)
    orders.handler()(print)
    app.provision()
    orders.send(1)
    other = consume(QueueLayout("orders", ONE_LEVEL))
    held, asked_at = other.take(1), []
    servicebus.lookups()
    with ThreadPoolExecutor() as threads:
        drain = threads.submit(app.drain)
        wait_until(lambda: asked_at.extend(servicebus.lookups()) or len(asked_at) >= 5)
        other.consumer.complete(held)
        assert drain.result().handled == 0
    asked_at += servicebus.lookups()
    # The first was the worker's as it started.
    assert asked_at[5] - asked_at[1] >= 0.2 + 0.4 + 0.8
