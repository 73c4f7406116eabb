import time
from contextlib import closing

import pytest
from azure.core.credentials import AccessToken
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.management import ServiceBusAdministrationClient

from ferryq.brokers import ServiceBus, open_broker
from ferryq.brokers.base import NO_DELIVERY_LIMIT
from ferryq.brokers.layout import Entity, TopicLayout
from ferryq.errors import InvalidMessage, Unavailable
from tests.brokers.helpers import bodies, envelope, envelopes
from tests.support.waiting import wait_until


@pytest.fixture
def broker_kind():
    return "servicebus"


@pytest.fixture
def admin(broker_setting):
    with ServiceBusAdministrationClient.from_connection_string(broker_setting) as admin:
        yield admin


def send_as_other_producer(setting, topic, messages):
    with ServiceBusClient.from_connection_string(setting).get_topic_sender(topic.name) as sender:
        sender.send_messages(messages)


def occupied(broker, topic):
    return {
        entity.name.partition("/")[2]: depth
        for entity, depth in broker.depth(topic).items()
        if depth
    }


def test_the_priority_queue_sample(broker, broker_setting, admin, provision, scratch_name, consume):
    filters = {"highPriority": "Priority = 'High'", "lowPriority": {"Priority": "Low"}}
    topic = provision(TopicLayout(scratch_name, subscriptions=filters))
    assert {each.name for each in admin.list_subscriptions(topic.name)} == set(filters)

    broker.publish(topic, [envelope("ours", priority=10, properties={"Priority": "High"})])
    theirs = [
        ServiceBusMessage(priority, application_properties={"Priority": priority})
        for priority in ("Low", "High", "Neither")
    ]
    send_as_other_producer(broker_setting, topic, theirs)
    assert occupied(broker, topic) == {"highPriority": 2, "lowPriority": 1}
    inbox, (high, low) = consume(topic), topic.entities()
    assert bodies(inbox.take(2, high)) == ["ours", "High"]
    assert inbox.take(1, low)[0].envelope.priority == -10


def test_other_subscriptions_are_split_by_level(
    broker, broker_setting, provision, scratch_name, consume
):
    filters = {
        "audit": None,
        "large": "amount > 100 OR sys.Label = 'priority'",
        "named": {"the name": "O'Hara' OR 1=1", "vip": True},
    }
    topic = provision(TopicLayout(scratch_name, subscriptions=filters))
    broker.publish(
        topic,
        [
            envelope(1, priority=10, properties={"amount": 250}),
            envelope(2, priority=-10, kind="priority"),
            envelope(3, properties={"the name": "O'Hara' OR 1=1", "vip": True}),
        ],
    )
    send_as_other_producer(broker_setting, topic, [ServiceBusMessage("4")])
    expected = {"audit.high": 1, "audit": 2, "audit.low": 1, "large.high": 1, "large.low": 1}
    assert occupied(broker, topic) == expected | {"named": 1}
    assert bodies(consume(topic).take(2, Entity(f"{topic.name}/audit", "normal"))) == [3, 4]


def test_provision_brings_existing_entities_up_to_date(broker, admin, provision, scratch_name):
    admin.create_topic(scratch_name)
    admin.create_subscription(scratch_name, "urgent", max_delivery_count=10)
    for sql in ("Priority = 'High'", "Priority = 'High'", "Priority <> 'Low'"):
        provision(TopicLayout(scratch_name, subscriptions={"urgent": sql}))
        rules = admin.list_rules(scratch_name, "urgent")
        assert [rule.filter.sql_expression for rule in rules] == [sql]
    assert admin.get_subscription(scratch_name, "urgent").max_delivery_count == NO_DELIVERY_LIMIT


@pytest.mark.parametrize(
    ("refused", "why"),
    [(envelope(bytes(2**20), id="huge"), "'huge' is over"), (envelope(1, id="x" * 129), "128")],
)
def test_a_message_that_cannot_be_held_stops_the_whole_send(broker, queue, refused, why):
    with pytest.raises(InvalidMessage, match=why):
        broker.publish(queue, [envelope("fine"), refused])
    assert list(broker.depth(queue).values()) == [0]


def test_endless_throttling_is_reported(servicebus, queue):
    servicebus.throttle(1000)
    with (
        closing(open_broker(servicebus.connection_string, retry_seconds=0.5)) as broker,
        pytest.raises(Unavailable, match="throttled"),
    ):
        broker.publish(queue, envelopes([1]))


def test_locks_are_renewed_while_waiting_and_while_taken(servicebus, broker, queue, consume):
    servicebus.set_lock_seconds(2)
    broker.publish(queue, envelopes([1, 2]))
    inbox = consume(queue)
    taken = inbox.take(1)
    renewed = servicebus.renewals()
    wait_until(lambda: servicebus.renewals() >= renewed + 8)
    taken += inbox.take(1)
    assert [(each.envelope.body, each.redelivered) for each in taken] == [
        (b"1", False),
        (b"2", False),
    ]
    inbox.consumer.complete(taken)
    inbox.close()
    assert list(broker.depth(queue).values()) == [0]


def test_lost_locks_bring_redelivery_and_never_dead_letters(servicebus, broker, queue, consume):
    broker.publish(queue, envelopes([1]))
    inbox = consume(queue)
    [held] = inbox.take(1)
    for _ in range(12):
        servicebus.lose_locks()
        inbox.consumer.complete([held])
        [again] = inbox.take(1)
        assert again.redelivered
        assert again.envelope == held.envelope
        held = again
    assert servicebus.dead_letters(queue.name) == 0
    inbox.consumer.complete([held])
    wait_until(lambda: list(broker.depth(queue).values()) == [0])


def test_a_waiting_message_whose_lock_is_lost_is_held_once(servicebus, broker, queue, consume):
    servicebus.set_lock_seconds(1)
    broker.publish(queue, envelopes([1]))
    inbox = consume(queue)
    inbox.wait_for(1)
    inbox.arrived.wait(20)
    inbox.arrived.clear()
    servicebus.lose_locks()
    assert inbox.arrived.wait(20)
    wait_until(lambda: inbox.consumer.waiting(inbox.entity) == 1)  # after the next renewal


def test_a_namespace_with_a_credential(servicebus, broker, scratch_name):
    class Credential:
        def get_token(self, *scopes, **options):
            return AccessToken("test-token", int(time.time()) + 3600)

    topic = TopicLayout(scratch_name, subscriptions={"urgent": "Priority = 'High'"})
    open_broker(ServiceBus(f"127.0.0.1:{servicebus.port}", Credential())).provision([topic])
    assert list(broker.depth(topic).values()) == [0]
