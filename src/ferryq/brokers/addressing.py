"""A send belongs to the queues that it matched when it was accepted, as without a broker.

A broker routes by the rules that it has when the message arrives. Where those would give other
queues, the copies are parked in the database instead.
"""

import logging
from collections import defaultdict
from typing import NamedTuple

from ferryq.brokers import packing, receipts
from ferryq.brokers.declared import is_provisioned
from ferryq.brokers.envelope import Envelope, scalars
from ferryq.storage import replies, routing, sending, settlement
from ferryq.storage.declarations import Declarations
from ferryq.storage.link import Link
from ferryq.storage.rows import Draft, Extras, Setback
from ferryq.storage.sending import UNMATCHED, Copy

log = logging.getLogger("ferryq")


class Addressed(NamedTuple):
    envelope: Envelope
    name: str
    """The queue or topic that it was sent to."""
    queues: list[str]
    """That queue, or the subscriptions that must get it."""


def queues_of(declarations: Declarations, name: str, draft: Draft) -> list[str]:
    if not declarations[name].is_topic:
        return [name]
    return [queue for queue, _ in routing.destinations(declarations, name, draft)]


def addressed(
    declarations: Declarations, name: str, drafts: list[Draft], now: float
) -> list[Addressed]:
    envelopes = packing.envelopes(declarations, name, drafts, now)
    return [
        Addressed(envelope, name, queues_of(declarations, name, draft))
        for envelope, draft in zip(envelopes, drafts, strict=True)
    ]


def without_repeats(
    link: Link, declarations: Declarations, sends: list[Addressed], drafts: list[Draft]
) -> list[Addressed]:
    """Each keeps only the queues to which its draft's id is new."""
    if not any(draft.id for draft in drafts):
        return sends
    copies = [
        Copy(queue, drafts[source], source)
        for source, sent in enumerate(sends)
        for queue in sent.queues
    ]
    new_to = defaultdict(list)
    for copy in sending.without_repeats(link, declarations, copies, drafts):
        new_to[copy.source].append(copy.queue)
    if 0 in new_to:
        replies.forget(link, Extras.unpack(drafts[0].extras).reply_to)
    return [sends[source]._replace(queues=queues) for source, queues in new_to.items()]


def may_publish(declarations: Declarations, sent: Addressed) -> bool:
    """Whether the broker would bring it to all of its queues, and to no other."""
    if declarations[sent.name].is_topic and not is_provisioned(declarations, sent.name):
        return False
    return _reached(declarations, sent) == sent.queues


def _reached(declarations: Declarations, sent: Addressed) -> list[str]:
    if not declarations[sent.name].is_topic:
        return [sent.name]
    # A rule that tests a list or an object would not see it on the broker.
    visible = scalars(sent.envelope.properties)
    return declarations.subscriptions[sent.name].match(
        visible, sent.envelope.kind, sent.envelope.id
    )


def park_missed(link: Link, declarations: Declarations, published: Addressed) -> None:
    """For the subscriptions whose rules may have changed while it was being published."""
    reached = _reached(declarations, published)
    for queue in _remaining(declarations, published):
        if queue not in reached:
            _park(link, declarations, queue, published.envelope, None)


def park(link: Link, declarations: Declarations, sent: Addressed, reason: str | None) -> None:
    """In place of publishing it. With a reason, the copies are dead letters."""
    if not (queues := _remaining(declarations, sent)):
        queues, reason = [sent.name], reason or UNMATCHED
    for queue in queues:
        _park(link, declarations, queue, sent.envelope, reason)


def _remaining(declarations: Declarations, sent: Addressed) -> list[str]:
    """Those of its queues that still exist."""
    if sent.queues == [sent.name]:
        return [] if declarations[sent.name].is_topic else sent.queues
    return [queue for queue in sent.queues if declarations[queue].topic == sent.name]


def _park(
    link: Link, declarations: Declarations, queue: str, envelope: Envelope, reason: str | None
) -> None:
    """With a receipt, as the broker may have a copy too."""
    if not receipts.insert(link, queue, [envelope.token], declarations[queue].receipt_window):
        return
    row = receipts.park(link, queue, packing.row_of(declarations, queue, envelope, 0))
    if reason:
        log.warning("%s: message %r is a dead letter: %s", queue, envelope.id, reason)
        settlement.set_back(link, queue, [Setback(row, False, None, reason)])
