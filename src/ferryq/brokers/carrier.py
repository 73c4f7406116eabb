"""An app's messages when a broker carries them, and the database keeps what a broker cannot."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import compress

from ferryq.brokers import addressing, declared, depths, outbox, provisioning
from ferryq.brokers.addressing import Addressed
from ferryq.brokers.base import Broker
from ferryq.brokers.errors import BrokerError, NotProvisioned
from ferryq.brokers.relay import Relay
from ferryq.brokers.relay_threads import SenderRelay
from ferryq.brokers.source import BrokerSource
from ferryq.errors import CommitUnknown, ConfigError, InvalidMessage, Unavailable
from ferryq.model.rows import Draft, given_keys
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection
from ferryq.storage.counting import Tally
from ferryq.storage.database import failing_fast
from ferryq.storage.database_source import DatabaseSource
from ferryq.storage.declarations import Declarations
from ferryq.storage.send_plan import Outbound, SendPlan, SendResult
from ferryq.storage.source import Source

log = logging.getLogger("ferryq")


class BrokerCarrier:
    """The `Carrier` that joins a database's store to a broker."""

    def __init__(self, access: Access, broker: Broker) -> None:
        self._access, self.broker = access, broker
        self._relay = SenderRelay(Relay(access.database, access.catalog, broker))
        self._warned: set[str] = set()

    def source(self, parked: DatabaseSource) -> Source:
        return BrokerSource(parked, self.broker)

    def require(self, feature: str) -> None:
        self.broker.require(feature)

    def count(self, connection: Connection, tallies: Mapping[str, Tally]) -> None:
        declarations = self._access.catalog.current(connection)
        for queue in filter(declared.is_carried, tallies):
            depths.count(connection, self.broker, declarations, queue, tallies[queue])

    def close(self) -> None:
        self._relay.finish()
        self.broker.close()

    # Entities

    def provision(self, names: Collection[str]) -> list[str]:
        layouts = provisioning.provision(self._access, self.broker, names)
        return [entity.name for layout in layouts for entity in layout.entities()]

    @failing_fast()
    def check_provisioned(self, name: str) -> None:
        declarations = self._access.declarations()
        it = declarations[name]
        if it.provisioned or it.is_topic or it.topic or not declared.is_carried(name):
            return
        try:
            self.broker.depth(declared.layout_of(declarations, name))
        except NotProvisioned:
            raise
        except BrokerError:
            pass  # It is down, or this sender may not ask. The outbox can take the send.

    def has_unrelayed(self) -> bool:
        with self._access.reading() as connection:
            return not outbox.is_empty(connection)

    def unsubscribe(self, subscription: str) -> None:
        provisioning.unsubscribe(self._access, self.broker, subscription)

    def erase(self, queue: str) -> None:
        with self._access.writing() as connection:
            outbox.discard(connection, queue)
        self.broker.delete(declared.layout_of(self._access.declarations(), queue))

    # Sending

    def publish(self, name: str, draft: Draft) -> str | None:
        if draft.id:  # It must be remembered in the same commit that makes its message durable.
            return None
        with self._access.database.connection() as connection:
            # Whatever is written has its declarations checked then, at no further round trip.
            with suppress(ConfigError, InvalidMessage):
                if not self._goes_to_broker(self._access.catalog.cached(connection), name, draft):
                    return None
            declarations = self._access.catalog.current(connection)
        if not self._goes_to_broker(declarations, name, draft):
            return None
        [sent] = self._addressed(declarations, name, [draft], self._access.database.now())
        # Only the outbox makes several publications happen all or not at all.
        takes_several = len(sent.queues) > 1 and not self.broker.has_filters
        if takes_several or not addressing.may_publish(declarations, sent):
            return None
        addressing.publish(self.broker, declarations, [sent])
        if declarations[name].is_topic:
            self._follow_changed_filters(declarations, sent)
        return sent.envelope.id

    def _follow_changed_filters(self, before: Declarations, published: Addressed) -> None:
        try:
            if self._access.declarations() is not before:
                with self._access.writing() as connection:
                    declarations = self._access.catalog.current(connection)
                    addressing.park_missed(connection, declarations, published)
        except Unavailable as error:
            raise CommitUnknown(f"a send was published, but not seen through: {error}") from None

    def pack(self, plan: SendPlan, name: str, drafts: list[Draft]) -> list[Outbound | None]:
        leave = [self._goes_to_broker(plan.declarations, name, draft) for draft in drafts]
        if not (leaving := [*compress(drafts, leave)]):
            return [None] * len(drafts)
        entries = map(outbox.packed, self._addressed(plan.declarations, name, leaving, plan.now))
        return [next(entries) if leaves else None for leaves in leave]

    def wrote(self, name: str, result: SendResult) -> None:
        self._relay.expect(len({copy.send for copy in result.stored if copy.outbound}))
        declarations = result.plan.declarations
        if declarations[name].is_topic and not declared.is_provisioned(declarations, name):
            self._warn_unprovisioned(declarations, name)

    def _addressed(
        self, declarations: Declarations, name: str, drafts: list[Draft], now: float
    ) -> list[Addressed]:
        """Pack drafts for the broker, and refuse now what it would refuse from the outbox."""
        self.broker.check([declared.layout_of(declarations, name)])
        sends = addressing.addressed(declarations, name, drafts, now)
        for sent in sends:
            self.broker.check_envelope(sent.envelope)
        return sends

    def committed(self) -> None:
        self._relay.relay_expected()

    def _goes_to_broker(self, declarations: Declarations, name: str, draft: Draft) -> bool:
        """Tell whether the broker carries a draft. Workers also look for it in the database."""
        if draft.id:
            self.broker.check_id(draft.id)
        order_key, debounce = given_keys(draft.order_key)
        if order_key or draft.tenant:
            self.require("tenant" if draft.tenant else "order_key")
        if draft.at or debounce or draft.group or draft.after_group:
            return False
        if not declarations[name].is_topic:
            # A broker's subscription takes messages only from its topic.
            return not draft.delay and declared.is_carried(name) and not declarations[name].topic
        if draft.parts:  # Each subscription gets the session's messages that match its filter.
            return False
        matches = addressing.queues_of(declarations, name, draft)
        if draft.delay or matches in ([], [name]):
            return False
        if any(declarations[queue].priority_rules for queue in matches):
            self.require("priority_rules on a subscription")
        return declared.is_provisioned(declarations, name)  # Old rules would drop messages unseen.

    def _warn_unprovisioned(self, declarations: Declarations, topic: str) -> None:
        if (wanted := declared.fingerprint(declarations, topic)) not in self._warned:
            self._warned.add(wanted)
            log.warning(
                "%s: its messages stay in the database until `ferryq provision` has given %s "
                "its subscriptions as they now are",
                topic,
                self.broker.name,
            )
