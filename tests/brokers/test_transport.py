"""What both brokers must do alike."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferryq.brokers.consumer import Capacity
from ferryq.brokers.layout import QueueLayout
from ferryq.errors import StorageError
from tests.brokers.helpers import bodies, envelope, envelopes
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")


def depth(broker, queue):
    return sum(broker.depth(queue).values())


def test_messages_arrive_as_they_were_sent(broker, queue, consume):
    properties = {"n": 2**70, "x": 0.1, "ok": True, "no": None, "å": [{"b": 1}], "ferryq": "mine"}
    sent = [
        envelope({"item": "té"}, kind="sale", priority=-7, properties=properties, expires_at=9.5),
        envelope(bytes(range(256)), id="ü" * 128),
        envelope(b""),
    ]
    inbox = consume(queue)
    broker.publish(queue, sent)
    assert inbox.arrived.wait(20)
    inbox.wait_for(3)
    assert [delivery.envelope for delivery in inbox.take(3)] == sent
    assert inbox.consumer.take(inbox.entity, 10) == []


def test_close_settles_what_was_completed_and_gives_back_the_rest(broker, queue, consume):
    broker.publish(queue, envelopes(range(8)))
    first = consume(queue)
    first.wait_for(8)
    taken = first.take(6)
    first.consumer.complete([taken[0], taken[1], taken[4]])
    first.close()
    wait_until(lambda: depth(broker, queue) == 5)
    again = consume(queue).take(5)
    assert bodies(again) == [2, 3, 5, 6, 7]
    assert all(delivery.redelivered for delivery in again)


@pytest.mark.parametrize("capacity", [Capacity(5, bytes=2**24), Capacity(100, bytes=50_000)])
def test_what_is_held_is_bounded(broker, queue, consume, capacity):
    sent = [envelope(bytes([n]) * 10_000) for n in range(20)]
    broker.publish(queue, sent)
    full = consume(queue, capacity)
    full.wait_for(5)
    other = consume(queue)
    rest = other.drain(15)
    assert full.consumer.waiting(full.entity) == 5
    other.close()

    later = [envelope(bytes([n]) * 10_000) for n in range(10)]
    broker.publish(queue, later)
    tokens = [delivery.envelope.token for delivery in rest + full.drain(15)]
    assert sorted(tokens) == sorted(each.token for each in sent + later)


def test_both_directions_reconnect_unaided(broker, broker_server, queue, consume):
    broker.publish(queue, envelopes(["first", "second"]))
    inbox = consume(queue)
    stale = inbox.take(2)
    broker_server.drop_connections()
    broker.publish(queue, envelopes(["third"]))
    fresh = inbox.take(3)
    assert sorted(bodies(fresh)) == ["first", "second", "third"]
    assert inbox.consumer.error is None

    assert all(delivery.lost for delivery in stale)
    inbox.consumer.complete(stale[1:])  # It must not settle whatever now has its number.
    inbox.close()
    wait_until(lambda: depth(broker, queue) == 3)


def test_threads_share_a_broker(broker, queue, consume):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: broker.publish(queue, envelopes([n])), range(80)))
    assert sorted(bodies(consume(queue).take(80))) == list(range(80))


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_a_forked_child_publishes_beside_its_parent(broker, queue, consume):
    def publish_and_close():
        broker.publish(queue, envelopes(["child"]))
        broker.close()

    broker.publish(queue, envelopes(["before"]))
    child = multiprocessing.get_context("fork").Process(target=publish_and_close, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0
    broker.publish(queue, envelopes(["after"]))
    assert bodies(consume(queue).take(3)) == ["before", "child", "after"]


def test_a_missing_queue_names_the_command_that_creates_it(
    broker, provision, scratch_name, consume
):
    queue = QueueLayout(scratch_name, {"normal": 0})
    with pytest.raises(StorageError, match=f"{scratch_name}.*ferryq provision"):
        broker.publish(queue, envelopes([1]))
    with pytest.raises(StorageError, match="ferryq provision"):
        broker.depth(queue)
    inbox = consume(queue)
    assert "ferryq provision" in str(wait_until(lambda: inbox.consumer.error))

    provision(queue)
    broker.publish(queue, envelopes([2]))
    assert bodies(inbox.take(1)) == [2]


def test_delete_removes_the_queue_and_is_safe_to_repeat(broker, queue):
    broker.publish(queue, envelopes([1]))
    broker.delete(queue)
    broker.delete(queue)
    with pytest.raises(StorageError, match="ferryq provision"):
        broker.publish(queue, envelopes([2]))


def test_other_producers_messages_are_read_as_they_are(queue, consume, send_as_other_producer):
    send_as_other_producer('{"item": "tea"}', "order-1", {"Priority": "High", "n": 3})
    send_as_other_producer("plain text", None, {"priority": -20, "ferryq": "not a stamp"})
    send_as_other_producer(b"\xff\xfe", None, {"Priority": "whenever"})
    json, text, raw = (delivery.envelope for delivery in consume(queue).take(3))
    assert (json.id, json.body, json.priority) == ("order-1", b'{"item": "tea"}', 10)
    assert json.properties == {"Priority": "High", "n": 3}
    assert (text.body, text.is_json, text.priority) == (b'"plain text"', True, -20)
    assert (raw.body, raw.is_json, raw.priority) == (b"\xff\xfe", False, 0)
    assert all(each.foreign and each.id for each in (json, text, raw))


def test_other_producers_messages_are_never_taken_for_each_other(
    queue, consume, send_as_other_producer
):
    for body, id in [("a", "reused"), ("b", "reused"), ("same", None), ("same", None)]:
        send_as_other_producer(body, id)
    first = consume(queue)
    tokens = [delivery.envelope.token for delivery in first.take(4)]
    assert len(set(tokens)) == 4
    first.close()
    assert [delivery.envelope.token for delivery in consume(queue).take(2)] == tokens[:2]
