"""An app's messages when a broker carries them, and the database keeps what a broker cannot."""

import logging
from collections.abc import Collection, Mapping

from ferryq.brokers import addressing, declared, depths, outbox, provisioning
from ferryq.brokers.addressing import Addressed
from ferryq.brokers.base import Broker
from ferryq.brokers.errors import BrokerError, NotProvisioned
from ferryq.brokers.relay import Relay
from ferryq.brokers.relay_threads import SenderRelay
from ferryq.brokers.source import BrokerSource
from ferryq.errors import CommitUnknown, ConfigError, InvalidMessage, Unavailable
from ferryq.model.rows import Draft, given_keys
from ferryq.storage import sending
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection
from ferryq.storage.counting import Tally
from ferryq.storage.database import failing_fast
from ferryq.storage.database_source import DatabaseSource
from ferryq.storage.declarations import Declarations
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
        declarations = self._access.declarations()
        if not self._goes_to_broker(declarations, name, draft):
            return None
        [sent] = self._addressed(declarations, name, [draft])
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

    def write(
        self, connection: Connection, declarations: Declarations, name: str, drafts: list[Draft]
    ) -> tuple[int, str | None]:
        leaving: list[Draft] = []
        staying: list[Draft] = []
        for draft in drafts:
            (leaving if self._goes_to_broker(declarations, name, draft) else staying).append(draft)
        repeats, id = 0, None
        if staying:
            repeats, id = sending.write(connection, declarations, name, staying)
        if not leaving:
            return repeats, id
        sends = self._addressed(declarations, name, leaving)
        if fresh := addressing.without_repeats(connection, declarations, sends, leaving):
            outbox.put(connection, fresh)
            self._relay.expect(len(fresh))
        return repeats + len(leaving) - len(fresh), sends[0].envelope.id

    def write_at_once(
        self,
        connection: Connection,
        declarations: Declarations,
        name: str,
        drafts: list[Draft],
        *,
        counted: bool,
    ) -> tuple[int, list[str]] | None:
        from ferryq.brokers import outbox_plan
        from ferryq.storage.postgres import send_plan

        if declarations[name].is_topic and not declared.is_provisioned(declarations, name):
            return None
        try:
            leaving = [it for it in drafts if self._goes_to_broker(declarations, name, it)]
            sends = self._addressed(declarations, name, leaving) if leaving else []
        except (ConfigError, InvalidMessage):
            return None  # Only the latest declarations can refuse a message.
        if not leaving:
            staying = [(name, draft) for draft in drafts]
            return send_plan.send(connection, declarations, staying, counted=counted)
        if len(leaving) < len(drafts) or not outbox_plan.fits(drafts):
            return None
        if done := outbox_plan.put(connection, declarations, sends, drafts, counted=counted):
            self._relay.expect(len(drafts) - done[0])
        return done

    def _addressed(
        self, declarations: Declarations, name: str, drafts: list[Draft]
    ) -> list[Addressed]:
        """Pack drafts for the broker, and refuse now what it would refuse from the outbox."""
        self.broker.check([declared.layout_of(declarations, name)])
        sends = addressing.addressed(declarations, name, drafts, self._access.database.now())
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
        return self._has_current_rules(declarations, name)

    def _has_current_rules(self, declarations: Declarations, topic: str) -> bool:
        """Tell whether a topic's rules are up to date. Old ones would drop messages unseen."""
        if declared.is_provisioned(declarations, topic):
            return True
        if (wanted := declared.fingerprint(declarations, topic)) not in self._warned:
            self._warned.add(wanted)
            log.warning(
                "%s: its messages stay in the database until `ferryq provision` has given %s "
                "its subscriptions as they now are",
                topic,
                self.broker.name,
            )
        return False
