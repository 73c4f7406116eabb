"""Relaying: publishing what waits in the outbox, and then deleting it there."""

import logging
from itertools import groupby
from typing import NamedTuple

from ferryq.brokers import addressing, outbox
from ferryq.brokers.addressing import Addressed
from ferryq.brokers.base import Broker
from ferryq.brokers.declared import own_layout
from ferryq.brokers.errors import BrokerError, NotProvisioned
from ferryq.brokers.outbox import Entry
from ferryq.errors import CommitUnknown, FerryqError, InvalidMessage, Unavailable
from ferryq.model.limits import MIB
from ferryq.storage.database import Database, failing_fast
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.options import TransactionOptions

# A destination that nobody has provisioned after this long is taken to be mistyped.
UNKNOWN_SECONDS = 600.0
# A broker may refuse a body past this size only once it has taken the messages before it.
# So such a message is published alone, or finding it would publish those again.
LARGE_BODY = MIB // 2
# If a crash undoes a lease or a deletion, the message is merely relayed again.
REPEATABLE = TransactionOptions(durable=False)

log = logging.getLogger("ferryq")


class Lease(NamedTuple):
    """One relay's hold on some entries: when it ends, and the declarations when it began."""

    until: float
    declarations: Declarations


class Relay:
    """Moves messages from the outbox to the broker. Any number of relays may run at once."""

    def __init__(self, database: Database, catalog: Catalog, broker: Broker) -> None:
        self._database, self._catalog, self._broker = database, catalog, broker
        self.refusals: dict[str, FerryqError] = {}
        """For each destination, why its last relay failed, if waiting will not mend that."""

    def step(self) -> int:
        """Relay some messages, the most urgent first, and count them.

        Those that fail stay leased, and so are tried again later.
        """
        with self._database.transaction(REPEATABLE) as connection:
            entries, until = outbox.lease(connection)
            lease = Lease(until, self._catalog.current(connection))
        failure: FerryqError | None = None
        for (destination, _), group in groupby(entries, _published_with):
            self.refusals.pop(destination, None)
            try:
                self._relay(list(group), lease)
            except (Unavailable, CommitUnknown) as error:
                failure = error
            except FerryqError as error:
                failure = self.refusals[destination] = error
        if failure:
            raise failure
        return len(entries)

    def _relay(self, entries: list[Entry], lease: Lease) -> None:
        leaving: list[Addressed] = []
        staying: list[tuple[Addressed, str | None]] = []
        for sent, damage in map(Entry.unpacked, entries):
            if not damage and addressing.may_publish(lease.declarations, sent):
                leaving.append(sent)
            else:
                staying.append((sent, damage))
        try:
            if addressing.needs_copies(self._broker, lease.declarations, entries[0].destination):
                staying += self._publish_copies(lease.declarations, leaving)
            elif leaving:
                staying += self._publish(lease.declarations, leaving)
        except NotProvisioned as error:
            if not lease.declarations[entries[0].destination].provisioned:
                self._give_up_on_old(entries, lease, str(error))
            raise
        except (Unavailable, CommitUnknown) as error:
            if not self._broker_answers(lease.declarations, leaving[0]):
                raise
            if not outbox.is_singled_out(entries):
                with self._database.transaction(REPEATABLE) as connection:
                    outbox.count_failure(connection, entries, lease.until)
                raise
            # The fault may yet be the broker's, so it is parked as ready, and not as dead.
            [sent], leaving = leaving, []
            staying.append((sent, None))
            log.warning(
                "%s: message %r goes through the database, as %s keeps failing to take it: %s",
                *(sent.name, sent.envelope.id, self._broker.name, error),
            )
        self._remove(entries, lease, staying, leaving)

    @failing_fast()
    def _broker_answers(self, declarations: Declarations, sent: Addressed) -> bool:
        try:
            self._broker.entity_depth(own_layout(declarations, sent.queues[0]).entities()[0])
        except BrokerError:
            return False
        return True

    def _give_up_on_old(self, entries: list[Entry], lease: Lease, reason: str) -> None:
        """Make dead letters of old entries, which can then be seen, and retried or purged."""
        sent_by = self._database.now() - UNKNOWN_SECONDS
        if old := [entry for entry in entries if entry.sent_at <= sent_by]:
            self._remove(old, lease, [(sent, reason) for sent, _ in map(Entry.unpacked, old)], [])

    def _remove(
        self,
        entries: list[Entry],
        lease: Lease,
        staying: list[tuple[Addressed, str | None]],
        published: list[Addressed],
    ) -> None:
        with self._database.transaction(REPEATABLE) as connection:
            if not outbox.remove(connection, entries, lease.until):
                return
            declarations = self._catalog.current(connection)
            for sent, reason in staying:
                addressing.park(connection, declarations, sent, reason)
            if declarations is not lease.declarations:
                for sent in published:
                    addressing.park_missed(connection, declarations, sent)

    @failing_fast()
    def _publish_copies(
        self, declarations: Declarations, sends: list[Addressed]
    ) -> list[tuple[Addressed, str | None]]:
        """Publish for each subscription apart, so that a full or missing one holds up no other."""
        staying: list[tuple[Addressed, str | None]] = []
        for queue, copies in addressing.copies(sends).items():
            try:
                staying += self._publish(declarations, copies)
            except (NotProvisioned, Unavailable, CommitUnknown) as error:
                is_missing = isinstance(error, NotProvisioned)
                if not (is_missing or self._broker_answers(declarations, copies[0])):
                    raise
                staying += [(copy, None) for copy in copies]
                log.warning("%s: its copies go through the database: %s", queue, error)
        return staying

    def _publish(
        self, declarations: Declarations, sends: list[Addressed]
    ) -> list[tuple[Addressed, str]]:
        """Publish the sends, and give those that the broker will never take, with its reasons."""
        if len(sends) == 1:
            reason = self._try_publishing(declarations, sends)
            return [] if reason is None else [(sends[0], reason)]
        all_small = all(len(sent.envelope.body) <= LARGE_BODY for sent in sends)
        if all_small and self._try_publishing(declarations, sends) is None:
            return []
        half = len(sends) // 2
        return self._publish(declarations, sends[:half]) + self._publish(declarations, sends[half:])

    def _try_publishing(self, declarations: Declarations, sends: list[Addressed]) -> str | None:
        """Publish the sends together, and give the reason if one of them is refused."""
        try:
            addressing.publish(self._broker, declarations, sends)
        except InvalidMessage as refusal:
            return str(refusal)
        except FerryqError:
            raise
        except Exception as error:  # Transports translate their own, so a message has caused it.
            return f"relaying it failed: {error!r}"
        return None


def _published_with(entry: Entry) -> tuple[str, int | None]:
    """Entries to one destination go together, but those that have failed take no others along."""
    return entry.destination, entry.priority if entry.failures else None
