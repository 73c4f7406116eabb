import logging
import runpy
from contextlib import closing
from pathlib import Path

import pika
import pytest

import ferryq
from ferryq.brokers import open_broker
from ferryq.brokers.declared import layout_of
from ferryq.brokers.layout import RETURNED, Entity, QueueLayout
from ferryq.brokers.rabbitmq import wire
from ferryq.brokers.rabbitmq.broker import QUEUE_ARGUMENTS
from ferryq.errors import StorageError, Unavailable
from tests.brokers.helpers import Inbox, bodies, envelopes, wait_for_its_relay
from tests.support.rabbitmq import PASSWORD, USER, RabbitMQ
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")


@pytest.fixture
def broker_kind():
    return "rabbitmq"


def test_a_long_send_arrives_whole_and_in_order(broker, queue, consume):
    broker.publish(queue, envelopes(range(4500)))
    inbox, received = consume(queue), []
    while len(received) < 4500:
        batch = inbox.take(100)
        received += bodies(batch)
        inbox.consumer.complete(batch)
    assert received == list(range(4500))


def test_a_message_outlives_many_consumers(broker, queue, consume):
    broker.publish(queue, envelopes(["innocent"]))
    for _ in range(25):
        inbox = consume(queue)
        assert bodies(inbox.take(1)) == ["innocent"]
        inbox.close()


def test_a_wrong_password_is_refused_and_never_shown(rabbitmq, caplog):
    caplog.set_level(logging.DEBUG)
    broker = open_broker(rabbitmq.url.replace(PASSWORD, "not-the-secret"))
    with pytest.raises(StorageError, match="refused the login") as refusal:
        broker.provision([QueueLayout("orders")])
    assert not isinstance(refusal.value, Unavailable)
    assert "not-the-secret" not in f"{refusal.value} {broker!r} {caplog.text}"


def test_a_queue_that_is_not_replicated_is_refused(rabbitmq, provision, scratch_name):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        connection.channel().queue_declare(scratch_name, durable=True)
    with pytest.raises(StorageError, match=f"inequivalent arg.*{scratch_name}"):
        provision(QueueLayout(scratch_name))


def test_a_consumer_resumes_when_its_queue_is_made_anew(broker, queue, consume):
    inbox = consume(queue)
    broker.publish(queue, envelopes(["old"]))
    inbox.wait_for(1)
    broker.delete(queue)
    wait_until(lambda: inbox.consumer.error)
    broker.provision([queue])
    broker.publish(queue, envelopes(["new"]))
    assert bodies(inbox.take(1)) == ["new"]


def test_a_consumer_resumes_after_the_servers_consumer_timeout(rabbitmq):
    queue = QueueLayout("orders", {"normal": 0})
    with (
        RabbitMQ(settings="consumer_timeout = 500") as server,
        closing(open_broker(server.url)) as broker,
    ):
        server.control("eval", "application:set_env(rabbit, channel_tick_interval, 100).")
        broker.provision([queue])
        broker.publish(queue, envelopes(["slow"]))
        with closing(Inbox(broker, queue)) as inbox:
            held, again = inbox.take(1) + inbox.take(1)
    assert again.redelivered
    assert again.envelope == held.envelope


def test_a_body_over_the_servers_limit_blocks_nothing(rabbitmq, shop):
    limit = (  # RabbitMQ 3 reads the first, and RabbitMQ 4 the second.
        "application:set_env(rabbit, max_message_size, {0}), "
        "persistent_term:put(max_message_size, {0})."
    )
    rabbitmq.control("eval", limit.format(1000))
    try:
        shop.app.close()  # A channel reads the limit when it opens.
        with pytest.raises(ferryq.InvalidMessage, match="max_message_size of 1,000"):
            shop.orders.send("x" * 2000)
        shop.orders.send_many(["before", "x" * 2000, "after"])
    finally:
        rabbitmq.control("eval", limit.format(2**27))
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == ["before", "after"]
    [letter] = shop.orders.dead_letters()
    assert "max_message_size" in letter.reason


def test_a_drain_that_may_not_relay_says_so(rabbitmq, shop):
    @shop.orders.transacted()
    def follow_up(message, tx):
        shop.orders.send("next")

    shop.orders.send("first")
    rabbitmq.control("set_permissions", USER, ".*", "^$", ".*")
    try:
        shop.app.close()  # A channel remembers what it was allowed.
        with pytest.raises(StorageError, match="ACCESS_REFUSED"):
            shop.app.drain()
    finally:
        rabbitmq.control("set_permissions", USER, ".*", ".*", ".*")
    assert shop.rows == 1


@pytest.fixture
def channel(rabbitmq):
    """Another program's channel."""
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def test_a_delivery_limit_loses_and_doubles_nothing(rabbitmq, shop, broker, channel):
    name, labels = shop.orders.name, pika.BasicProperties(message_id="order-1")
    rabbitmq.control("set_policy", name, f"^{name}", '{"delivery-limit": 1}')
    shop.orders.transacted()(shop.record)
    channel.basic_publish("", name, b"handled", labels)
    shop.app.drain()
    channel.basic_publish("", name, b"handled", labels)
    shop.orders.send("waiting")

    def crash_holding_them():
        with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
            doomed = connection.channel()
            while doomed.basic_get(name)[0]:
                pass
        return broker.entity_depth(Entity(name, RETURNED)) == 2

    wait_until(crash_holding_them)
    assert shop.orders.stats().ready == 2
    shop.app.drain()
    assert (shop.sales, shop.orders.stats().ready) == (["handled", "waiting"], 0)


def test_a_held_message_outlives_restarts_under_a_delivery_limit(rabbitmq, shop):
    name, seen = shop.orders.name, []
    rabbitmq.control("set_policy", name, f"^{name}", '{"delivery-limit": 1}')

    @shop.orders.handler()
    def stop_after_one(message):
        seen.append(message.body)
        if message.body == "urgent":
            worker.stop()

    shop.orders.send("held", priority="low")
    for _ in range(5):
        shop.orders.send("urgent", priority="high")
        worker = shop.app.worker(concurrency=1)
        worker.run()
    shop.app.drain()
    assert "held" in seen


class DeeplyNested(pika.BasicProperties):
    """Headers that another client could send, and that pika would refuse to encode."""

    def encode(self):
        table = bytes(4)
        for _ in range(40):
            table = (len(table) + 3).to_bytes(4) + b"\x01aF" + table
        return [self.FLAG_HEADERS.to_bytes(2), table]


@pytest.mark.skipif(
    not hasattr(pika.frame.Header(1, 0, None), "decode_error"), reason="this pika decodes them"
)
def test_headers_that_nest_too_deeply_make_a_dead_letter(shop, channel):
    channel.basic_publish("", shop.orders.name, b"deep", DeeplyNested())
    shop.orders.send("next")
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert [(it.body, it.reason) for it in shop.orders.dead_letters()] == [("deep", wire.TOO_DEEP)]
    shop.orders.retry_dead()
    shop.app.drain()
    assert shop.sales == ["next", "deep"]


def test_a_message_that_expires_on_the_broker_is_a_dead_letter(shop, broker, channel):
    channel.basic_publish("", shop.orders.name, b"late", pika.BasicProperties(expiration="1"))
    wait_until(lambda: broker.entity_depth(Entity(shop.orders.name, RETURNED)))
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert [(it.body, it.reason) for it in shop.orders.dead_letters()] == [("late", wire.EXPIRED)]


def test_the_first_releases_queues_go_on_working(open_app, scratch_name, channel, caplog):
    channel.queue_declare(scratch_name, durable=True, arguments=QUEUE_ARGUMENTS)
    app, seen = open_app(), []
    orders = app.queue(scratch_name, levels={"normal": 0})
    orders.handler()(lambda message: seen.append(message.body))
    orders.send("before")
    app.drain()
    orders.send("after")
    app.provision()
    app.drain()
    assert seen == ["before", "after"]
    assert "made without a dead-letter route" in caplog.text


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_the_priority_queue_example(rabbitmq, broker, database, monkeypatch, caplog):
    monkeypatch.setenv("FERRYQ_DATABASE", database)
    monkeypatch.setenv("FERRYQ_BROKER", rabbitmq.url)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/priority_queue.py")
    with closing(example["app"]) as app:
        assert app.provision() == ["messages/highPriority", "messages/lowPriority"]
        app.around_send(wait_for_its_relay)
        example["send_round"]()
        layout = layout_of(app.store.declarations(), "messages")
        assert list(broker.depth(layout).values()) == [10, 10]
        app.drain()
    # Should the timer tick meanwhile, its round follows.
    handled = [line.split(" priority ")[0] for line in caplog.messages if " handled: " in line]
    assert handled[:10] == ["highPriority handled: High"] * 10
    assert handled.count("lowPriority handled: Low") >= 10


@pytest.mark.parametrize("trouble", ["deleted", "full"])
def test_one_subscriptions_trouble_holds_up_no_other(
    open_app, scratch_name, broker, channel, trouble
):
    app, seen = open_app(), []
    topic = app.topic(scratch_name, levels={"normal": 0})
    subscriptions = [topic.subscription(name) for name in ("audit", "billing", "mail")]
    for each in subscriptions:
        each.transacted()(lambda message, tx: seen.append((message.queue, message.body)))
    app.provision()
    audit, billing, mail = (each.name for each in subscriptions)
    channel.queue_delete(billing)
    if trouble == "full":
        limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
        channel.queue_declare(billing, durable=True, arguments=QUEUE_ARGUMENTS | limit)
    for body in range(4):
        topic.send(body)
    assert [broker.entity_depth(Entity(name, "normal")) for name in (audit, mail)] == [4, 4]
    if trouble == "deleted":
        app.provision()
    app.drain()
    assert sorted(seen) == [(name, body) for name in (audit, billing, mail) for body in range(4)]


def test_a_session_is_one_message_on_the_broker(shop, broker):
    with shop.orders.session("basket") as basket:
        for item in ("tea", "cake"):
            basket.send(item)
    assert (broker.entity_depth(Entity(shop.orders.name, "normal")), shop.rows) == (1, 0)
    shop.orders.transacted(batch=1)(shop.record)
    assert (shop.app.drain().commits, shop.sales) == (1, ["tea", "cake"])


def test_rules_see_another_producers_correlation_id(shop, channel):
    orders = shop.app.queue(shop.orders.name, priority_rules={"sys.CorrelationId = 'vip'": 50})
    channel.basic_publish("", orders.name, b"1", pika.BasicProperties(correlation_id="vip"))
    seen = []
    orders.handler()(lambda message: seen.append(message.priority))
    shop.app.drain()
    assert seen == [50]
