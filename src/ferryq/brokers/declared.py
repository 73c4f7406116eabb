"""From the stored declarations, which every process shares, to a broker's entities."""

import hashlib
from functools import lru_cache

import msgspec

from ferryq.brokers.layout import DEFAULT_LEVELS, EVERY_PRIORITY, Lane, QueueLayout, TopicLayout
from ferryq.storage.declarations import Declarations

OUTBOX = "ferryq:outbox"


def is_carried(name: str) -> bool:
    """Timers and the outbox are rows in the database, whatever the broker."""
    return name != OUTBOX and not name.startswith("timer:")


@lru_cache(maxsize=1024)
def layout_of(declarations: Declarations, name: str) -> QueueLayout:
    """That of a queue, or of a topic with all its subscriptions."""
    if not declarations[name].is_topic:
        return QueueLayout(name, declarations[name].levels or DEFAULT_LEVELS)
    return _topic_layout(declarations, name, subscriptions_of(declarations, name))


def own_layout(declarations: Declarations, queue: str) -> QueueLayout:
    """That of the lanes which hold one queue's or one subscription's messages."""
    if not (topic := declarations[queue].topic):
        return layout_of(declarations, queue)
    return _topic_layout(declarations, topic, [queue])


def _topic_layout(declarations: Declarations, topic: str, queues: list[str]) -> TopicLayout:
    names = {queue: queue.removeprefix(f"{topic}/") for queue in queues}
    filters = {name: declarations[queue].filter for queue, name in names.items()}
    split = frozenset(
        names[lane.queue]
        for lane in provisioned_lanes(declarations, queues)
        if lane.level != EVERY_PRIORITY
    )
    return TopicLayout(topic, declarations[topic].levels or DEFAULT_LEVELS, filters, split)


def subscriptions_of(declarations: Declarations, topic: str) -> list[str]:
    return [queue for queue, it in declarations.declared.items() if it.topic == topic]


def provisioned_lanes(declarations: Declarations, subscriptions: list[str]) -> list[Lane]:
    """Those that may exist on the broker. A subscription's `provisioned` lists their levels."""
    return [
        Lane(queue, level)
        for queue in subscriptions
        for level in declarations[queue].provisioned.split()
    ]


@lru_cache(maxsize=1024)
def fingerprint(declarations: Declarations, name: str) -> str:
    """Stored by `provision`, to tell later whether the broker has what is declared."""
    written = msgspec.json.encode(layout_of(declarations, name), order="sorted")
    return hashlib.sha256(written).hexdigest()[:16]


def is_provisioned(declarations: Declarations, name: str) -> bool:
    return declarations[name].provisioned == fingerprint(declarations, name)
