"""From the stored declarations, which every process shares, to a broker's entities."""

import hashlib
from functools import lru_cache

import msgspec

from ferryq.brokers.layout import DEFAULT_LEVELS, QueueLayout, TopicLayout
from ferryq.storage.declarations import Declarations

OUTBOX = "ferryq:outbox"


def is_carried(name: str) -> bool:
    """Timers and the outbox are rows in the database, whatever the broker."""
    return name != OUTBOX and not name.startswith("timer:")


@lru_cache(maxsize=1024)
def layout_of(declarations: Declarations, name: str) -> QueueLayout:
    """That of a queue, or of a topic with all its subscriptions."""
    levels = declarations[name].levels or DEFAULT_LEVELS
    if not declarations[name].is_topic:
        return QueueLayout(name, levels)
    filters = {
        queue.removeprefix(f"{name}/"): declared.filter
        for queue, declared in declarations.declared.items()
        if declared.topic == name
    }
    return TopicLayout(name, levels, filters)


def own_layout(declarations: Declarations, queue: str) -> QueueLayout:
    """That of the lanes which hold one queue's or one subscription's messages."""
    if not (topic := declarations[queue].topic):
        return layout_of(declarations, queue)
    filters = {queue.removeprefix(f"{topic}/"): declarations[queue].filter}
    return TopicLayout(topic, layout_of(declarations, topic).levels, filters)


@lru_cache(maxsize=1024)
def fingerprint(declarations: Declarations, name: str) -> str:
    """Stored by `provision`, to tell later whether the broker has what is declared."""
    written = msgspec.json.encode(layout_of(declarations, name), order="sorted")
    return hashlib.sha256(written).hexdigest()[:16]


def is_provisioned(declarations: Declarations, name: str) -> bool:
    return declarations[name].provisioned == fingerprint(declarations, name)
