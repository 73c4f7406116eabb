"""A send belongs to the queues that it matched when it was accepted, as without a broker.

A broker routes by the rules that it has when the message arrives. Where those would give other
queues, the copies are parked in the database instead.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from ferryq.brokers import packing, parking
from ferryq.brokers.base import Broker
from ferryq.brokers.declared import is_provisioned, layout_of, own_layout
from ferryq.brokers.envelope import Envelope, scalars
from ferryq.model.rows import Draft
from ferryq.storage import routing
from ferryq.storage.connection import Connection
from ferryq.storage.declarations import Declarations
from ferryq.storage.send_plan import UNMATCHED


class Addressed(NamedTuple):
    """A send, with the queues that must get it."""

    envelope: Envelope
    name: str
    """The queue or topic that it was sent to."""
    queues: list[str]
    """That queue, or the subscriptions that must get it."""


def queues_of(declarations: Declarations, name: str, draft: Draft) -> list[str]:
    """Give the queues that a send to this queue or topic must reach."""
    if not declarations[name].is_topic:
        return [name]
    return [queue for queue, _ in routing.destinations(declarations, name, draft)]


def addressed(
    declarations: Declarations, name: str, drafts: list[Draft], now: float
) -> list[Addressed]:
    """Pack drafts for the broker, each with the queues that it must reach."""
    envelopes = packing.envelopes(declarations, name, drafts, now)
    return [
        Addressed(envelope, name, queues_of(declarations, name, draft))
        for envelope, draft in zip(envelopes, drafts, strict=True)
    ]


def may_publish(declarations: Declarations, sent: Addressed) -> bool:
    """Tell whether the broker would bring a send to all of its queues, and to no other."""
    if declarations[sent.name].is_topic and not is_provisioned(declarations, sent.name):
        return False
    return _reached(declarations, sent) == sent.queues


def needs_copies(broker: Broker, declarations: Declarations, name: str) -> bool:
    """Tell whether this is a topic on a broker that has no filters, which is given each copy."""
    return declarations[name].is_topic and not broker.has_filters


def copies(sends: list[Addressed]) -> dict[str, list[Addressed]]:
    """Give each queue's copies of some sends."""
    by_queue = defaultdict(list)
    for sent in sends:
        for queue in sent.queues:
            by_queue[queue].append(sent._replace(queues=[queue]))
    return by_queue


def publish(broker: Broker, declarations: Declarations, sends: list[Addressed]) -> None:
    """Publish sends to one queue or topic."""
    if not needs_copies(broker, declarations, sends[0].name):
        broker.publish(layout_of(declarations, sends[0].name), [sent.envelope for sent in sends])
        return
    for queue, its_copies in copies(sends).items():
        broker.publish(own_layout(declarations, queue), [sent.envelope for sent in its_copies])


def _reached(declarations: Declarations, sent: Addressed) -> list[str]:
    if not declarations[sent.name].is_topic:
        return [sent.name]
    # A rule that tests a list or an object would not see it on the broker.
    visible = scalars(sent.envelope.properties)
    return declarations.subscriptions[sent.name].match(
        visible, sent.envelope.kind, sent.envelope.id
    )


def park_missed(connection: Connection, declarations: Declarations, published: Addressed) -> None:
    """Park copies for the subscriptions whose rules changed while a send was being published."""
    reached = _reached(declarations, published)
    for queue in _remaining(declarations, published):
        if queue not in reached:
            _park(connection, declarations, queue, published.envelope, None)


def park(
    connection: Connection, declarations: Declarations, sent: Addressed, reason: str | None
) -> None:
    """Park a send's copies in place of publishing it. With a reason, they are dead letters."""
    if not (queues := _remaining(declarations, sent)):
        queues, reason = [sent.name], reason or UNMATCHED
    for queue in queues:
        _park(connection, declarations, queue, sent.envelope, reason)


def _remaining(declarations: Declarations, sent: Addressed) -> list[str]:
    """Give those of a send's queues that still exist."""
    if sent.queues == [sent.name]:
        return [] if declarations[sent.name].is_topic else sent.queues
    return [queue for queue in sent.queues if declarations[queue].topic == sent.name]


def _park(
    connection: Connection,
    declarations: Declarations,
    queue: str,
    envelope: Envelope,
    reason: str | None,
) -> None:
    """Store one queue's copy. It gets a receipt, as the broker may have a copy too."""
    row = packing.row_of(declarations, queue, replace(envelope, fault=reason))
    parking.park(connection, queue, [row], declarations[queue].receipt_window)
