"""An app's messages when a broker carries them, and the database keeps what a broker cannot."""

import logging
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ferryq.brokers import addressing, outbox, provisioning
from ferryq.brokers.addressing import Addressed
from ferryq.brokers.base import Broker, NotProvisioned
from ferryq.brokers.declared import fingerprint, is_carried, is_provisioned, layout_of, own_layout
from ferryq.brokers.inbox import Holding
from ferryq.brokers.layout import QueueLayout
from ferryq.brokers.relaying import SendersRelay
from ferryq.brokers.source import BrokerSource
from ferryq.errors import CommitUnknown, StorageError, Unavailable
from ferryq.storage import workers
from ferryq.storage.counting import Tally
from ferryq.storage.database import Database, impatiently
from ferryq.storage.declarations import Declarations
from ferryq.storage.link import Link
from ferryq.storage.rows import Draft
from ferryq.storage.source import Source
from ferryq.storage.store import Store

log = logging.getLogger("ferryq")


class Unrelayed(threading.local):
    """How many messages this thread has put in the outbox since it last relayed."""

    count = 0


class BrokerStore(Store):
    def __init__(self, database: Database, broker: Broker) -> None:
        super().__init__(database)
        self.broker = broker
        self._relay = outbox.Relay(database, self.catalog, broker)
        self._relaying = SendersRelay(self._relay)
        self._unrelayed = Unrelayed()
        self._warned: set[str] = set()

    def source(self, lease: float) -> Source:
        return BrokerSource(self.database.twin(), lease, self.broker)

    def close(self) -> None:
        self._relaying.finish()
        super().close()
        self.broker.close()

    def require(self, feature: str) -> None:
        self.broker.require(feature)

    # Entities

    def provision(self, names: Collection[str]) -> list[QueueLayout]:
        return provisioning.provision(self, self.broker, names)

    @impatiently()
    def require_entities(self, name: str) -> None:
        """Raise if the broker says that it lacks a queue. It may be down, or not allowed to say."""
        declarations = self.declarations()
        it = declarations[name]
        if it.provisioned or it.is_topic or it.topic or not is_carried(name):
            return
        try:
            self.broker.depth(layout_of(declarations, name))
        except StorageError as error:
            if isinstance(error, NotProvisioned):
                raise

    def forget(self, subscription: str) -> None:
        provisioning.unsubscribe(self, self.broker, subscription)

    def census(self, link: Link, queues: list[str]) -> dict[str, Tally]:
        tallies = super().census(link, queues)
        for queue in filter(is_carried, tallies):
            self._count_carried(link, queue, tallies[queue])
        return tallies

    def _count_carried(self, link: Link, queue: str, tally: Tally) -> None:
        declarations = self.catalog.current(link)
        for level, count in outbox.counts(link, queue).items():
            tally.add("ready", level, count, None)
        if declarations[queue].is_topic:
            return
        layout, held = own_layout(declarations, queue), _reported_holdings(link, queue)
        # The database may know of queues that were never on the broker.
        with suppress(NotProvisioned):
            for lane, depth in self.broker.depth(layout).items():
                waiting, running, waited = held.get(lane.level, (0, 0, 0))
                ready = depth - running if self.broker.depth_counts_held else depth + waiting
                since = self.database.now() - waited if waited and max(ready, running) > 0 else None
                tally.add("ready", layout.shown_as(lane), max(0, ready), since)
                tally.add("running", layout.shown_as(lane), running, None)

    # Sending

    def send(self, name: str, draft: Draft, tx: Any) -> str:
        if tx is not None or self.database.current():
            return super().send(name, draft, tx)
        # An id must be remembered in the same commit that makes its message durable.
        if not draft.id and self._goes_to_broker(declarations := self.declarations(), name, draft):
            [sent] = addressing.addressed(declarations, name, [draft], self.database.now())
            if addressing.may_publish(declarations, sent):
                self._publish(declarations, sent)
                return sent.envelope.id
        id = super().send(name, draft, None)
        self.committed()
        return id

    def _publish(self, declarations: Declarations, sent: Addressed) -> None:
        self.broker.publish(layout_of(declarations, sent.name), [sent.envelope])
        try:
            if declarations[sent.name].is_topic and self.declarations() is not declarations:
                with self.writing() as link:
                    addressing.park_missed(link, self.catalog.current(link), sent)
        except Unavailable as error:
            raise CommitUnknown(f"a send was published, but not seen through: {error}") from None

    def may_group(self, draft: Draft) -> bool:
        """Each is published as it comes, in no transaction."""
        return False

    def send_within(self, link: Link, name: str, draft: Draft) -> str:
        with self._indivisibly(link):
            return self.write(link, self.catalog.current(link), name, [draft])[1] or ""

    def send_many(self, name: str, chunks: Iterable[list[Draft]], tx: Any) -> tuple[int, int]:
        """Through the outbox, as a broker cannot take many messages all or nothing."""
        sent = super().send_many(name, chunks, tx)
        if tx is None:
            self.committed()
        return sent

    def write(
        self, link: Link, declarations: Declarations, name: str, drafts: list[Draft]
    ) -> tuple[int, str | None]:
        leaving: list[Draft] = []
        staying: list[Draft] = []
        for draft in drafts:
            if draft.id:
                self.broker.check_id(draft.id)
            (leaving if self._goes_to_broker(declarations, name, draft) else staying).append(draft)
        repeats, id = super().write(link, declarations, name, staying) if staying else (0, None)
        if not leaving:
            return repeats, id
        self.broker.check([layout_of(declarations, name)])
        sends = addressing.addressed(declarations, name, leaving, self.database.now())
        if fresh := addressing.without_repeats(link, declarations, sends, leaving):
            outbox.put(link, fresh)
            self._unrelayed.count += len(fresh)
        return repeats + len(leaving) - len(fresh), sends[0].envelope.id

    def committed(self) -> None:
        if not self.database.current():
            owed, self._unrelayed.count = self._unrelayed.count, 0
            self._relaying.relay(owed)

    def _goes_to_broker(self, declarations: Declarations, name: str, draft: Draft) -> bool:
        """Otherwise it is stored as it would be without a broker, where workers also look."""
        if draft.order_key or draft.tenant or draft.parts:
            self.require("session" if draft.parts else "tenant" if draft.tenant else "order_key")
        if not declarations[name].is_topic:
            # A broker's subscription takes messages only from its topic.
            return not draft.delay and is_carried(name) and not declarations[name].topic
        self.require("topics")
        matches = addressing.queues_of(declarations, name, draft)
        if draft.delay or matches in ([], [name]):
            return False
        if any(declarations[queue].priority_rules for queue in matches):
            self.require("priority_rules on a subscription")
        return self._has_current_rules(declarations, name)

    def _has_current_rules(self, declarations: Declarations, topic: str) -> bool:
        """Old rules would drop a new subscription's messages without a trace."""
        wanted = fingerprint(declarations, topic)
        if (current := is_provisioned(declarations, topic)) or wanted in self._warned:
            return current
        self._warned.add(wanted)
        log.warning(
            "%s: its messages stay in the database until `ferryq provision` has given %s "
            "its subscriptions as they now are",
            topic,
            self.broker.name,
        )
        return False


def _reported_holdings(link: Link, queue: str) -> dict[str, Holding]:
    """Those of all live workers together, for each level."""
    totals: dict[str, Holding] = {}
    for worker in workers.live(link):
        for level, (waiting, out, waited) in worker.get("held", {}).get(queue, {}).items():
            rest = totals.get(level, Holding(0, 0, 0))
            totals[level] = Holding(
                rest.waiting + waiting, rest.out + out, max(rest.waited, waited)
            )
    return totals
