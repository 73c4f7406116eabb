"""A topic on a broker gives each subscription what it would get without a broker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

import ferryq
from ferryq.brokers import outbox
from ferryq.brokers.declared import layout_of
from ferryq.brokers.errors import NotProvisioned
from ferryq.brokers.layout import DEFAULT_LEVELS, RETURNED, Entity
from tests.brokers.helpers import envelope

SWEDEN, POLAND = {"region": "se"}, {"region": "pl"}
on_servicebus = pytest.mark.parametrize("broker_kind", ["servicebus"])


@pytest.fixture
def topic(open_app, scratch_name):
    return open_app().topic(scratch_name)


@pytest.fixture
def seen():
    return []


@pytest.fixture
def subscribe(topic, seen):
    def subscribe(name, filter=None, **options):
        subscription = topic.subscription(name, filter, **options)
        subscription.transacted()(lambda message, tx: seen.append((name, message.body)))
        topic.app.provision()
        return subscription

    return subscribe


@pytest.fixture
def leave_in_outbox(topic, postgres_url):
    def send(body, **options):
        with psycopg.connect(postgres_url) as own:
            topic.send(body, tx=own, **options)

    return send


@pytest.fixture
def entities(topic, broker):
    def levels_of(subscription):
        found = set()
        for level in (*DEFAULT_LEVELS, RETURNED):
            with suppress(NotProvisioned):
                broker.entity_depth(Entity(f"{topic.name}/{subscription}", level))
                found.add(level)
        return found

    return levels_of


def test_the_outbox_keeps_to_the_filters_that_a_send_met(topic, subscribe, seen, leave_in_outbox):
    subscribe("changed", SWEDEN)
    subscribe("same")
    leave_in_outbox("tea", properties=SWEDEN)
    topic.subscription("changed", POLAND)
    subscribe("later")
    topic.app.drain()
    assert sorted(seen) == [("changed", "tea"), ("same", "tea")]


def test_a_send_whose_subscriptions_are_gone_is_unmatched(topic, subscribe, seen, leave_in_outbox):
    subscribe("gone")
    leave_in_outbox("tea", id="order")
    topic.unsubscribe("gone")
    subscribe("later")
    topic.app.drain()
    assert [letter.reason for letter in topic.dead_letters()] == ["no subscription matched"]
    topic.retry_dead()
    topic.app.drain()
    assert seen == [("later", "tea")]


@pytest.mark.parametrize("id", [None, "relayed"])
@pytest.mark.parametrize("in_time", [True, False])
def test_a_filter_may_change_during_a_publication(
    topic, subscribe, seen, proxied_app, broker_proxy, id, in_time
):
    subscribe("changed", SWEDEN)
    publishing = broker_proxy.hold_at(b'"tea"', delivered=in_time)
    with ThreadPoolExecutor() as threads:
        send = threads.submit(proxied_app.topic(topic.name).send, "tea", properties=SWEDEN, id=id)
        with publishing:
            topic.subscription("changed", POLAND)
            topic.app.provision()
        send.result()
    topic.app.drain()
    assert seen == [("changed", "tea")]


def test_a_relay_that_is_repeated_after_a_change_doubles_nothing(
    topic, subscribe, seen, proxied_app, broker_proxy
):
    subscribe("changed", SWEDEN)
    unconfirmed = broker_proxy.hold_at(b'"tea"', delivered=True)
    proxied_app.topic(topic.name).send_many(["tea"], properties=SWEDEN)
    with unconfirmed:
        topic.subscription("changed", POLAND)
        topic.app.provision()
        topic.app.store.database.skew.seconds += outbox.LEASE
        topic.app.drain()
    assert seen == [("changed", "tea")]


@on_servicebus
def test_a_refused_send_is_its_subscriptions_dead_letter(topic, subscribe, seen):
    subscription, huge = subscribe("all"), "x" * 2_000_000
    topic.send(huge, id="order")
    assert subscription.retry_dead() == 1
    topic.app.drain()
    assert seen == [("all", huge)]


def test_each_subscription_has_its_own_dedupe_window(topic, subscribe, seen):
    subscribe("long", dedupe_window="24h")
    subscribe("short", dedupe_window="1h")
    for body in ("first", "again"):
        topic.send(body, id="order")
        topic.app.drain()
        topic.app.store.database.skew.seconds += 7200
    assert sorted(seen) == [("long", "first"), ("short", "again"), ("short", "first")]


def test_a_repeat_reaches_only_a_subscription_that_is_new(topic, subscribe, seen):
    subscribe("old")
    topic.send(1, id="1")
    subscribe("new")
    assert topic.send_many([ferryq.Outgoing(n, id=str(n)) for n in (1, 2, 2)]) == (2, 1)
    topic.app.drain()
    assert sorted(seen) == [("new", 1), ("new", 2), ("old", 1), ("old", 2)]


@pytest.mark.parametrize("step", [1, -1], ids=["gains", "loses"])
def test_a_filter_may_gain_or_lose_a_priority_test(topic, subscribe, seen, entities, step):
    def send(bodies):
        for body, priority in zip(bodies, ("High", "Normal", "Low"), strict=True):
            topic.send(body, properties=SWEDEN | {"Priority": priority})

    before, after = ["region = 'se'", "region = 'se' OR Priority = 'High'"][::step]
    subscription = subscribe("changed", before)
    send([1, 2, 3])
    topic.subscription("changed", after)
    topic.app.provision()
    send([4, 5, 6])
    assert subscription.stats().ready == 6
    topic.app.drain()
    assert sorted(body for _, body in seen) == [1, 2, 3, 4, 5, 6]
    topic.unsubscribe("changed")
    assert entities("changed") == set()


def test_a_level_is_removed_only_when_it_is_empty(topic, subscribe, seen, entities):
    def provision(**levels):
        topic.app.topic(topic.name, levels=levels)
        topic.app.provision()

    subscribe("all")
    topic.send("tea", priority="high")
    with pytest.raises(ferryq.ConfigError, match=r"all\.high' still holds 1"):
        provision(normal=0)
    provision(high=1, normal=0)
    topic.app.drain()
    provision(normal=0)
    assert (seen, entities("all") - {RETURNED}) == ([("all", "tea")], {"normal"})


def test_unsubscribing_removes_levels_that_are_no_longer_declared(topic, subscribe, entities):
    subscribe("all")
    topic.app.topic(topic.name, levels={"normal": 0})
    topic.unsubscribe("all")
    assert entities("all") == set()


@pytest.mark.parametrize("broker_kind", ["rabbitmq"])
def test_rabbitmq_holds_a_copy_for_each_subscription_that_matches(topic, subscribe, broker):
    subscribe("all")
    subscribe("swedish", "region = 'se'")
    topic.send("both", properties=SWEDEN, priority="high")
    topic.send("one", properties=POLAND)
    depths = broker.depth(layout_of(topic.app.store.declarations(), topic.name))
    held = {it.name.removeprefix(topic.name): depth for it, depth in depths.items() if depth}
    assert held == {"/all.high": 1, "/all": 1, "/swedish.high": 1}


@pytest.mark.parametrize("broker_kind", ["rabbitmq"])
def test_a_topic_does_not_strand_a_queue_of_its_name(topic, subscribe, broker, queue):
    broker.publish(queue, [envelope("tea")])
    with pytest.raises(ferryq.ConfigError, match="holds 1 messages, which no subscription"):
        subscribe("all")
