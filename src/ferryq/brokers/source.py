"""A worker's messages when a broker carries them.

A message is settled with the broker only after a commit has stored its receipt: with the handler's
writes, or with a copy that is parked in the database. Parked messages are ordinary rows, which the
database's source serves, so retries, crashes and dead letters have no rule here.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ferryq.brokers import outbox, parking, receipts
from ferryq.brokers.base import Broker
from ferryq.brokers.declared import is_carried, own_layout
from ferryq.brokers.depths import REPORT
from ferryq.brokers.listener import BrokerListener
from ferryq.brokers.packing import DeliveredRow
from ferryq.brokers.polling import Backoff
from ferryq.brokers.receiver import Held, HeldCounts, Receiver
from ferryq.brokers.receivers import Receivers
from ferryq.brokers.relay import Relay
from ferryq.brokers.relay_threads import WorkerRelay
from ferryq.errors import StorageError
from ferryq.model.claims import Allowance, Head, Take
from ferryq.model.rows import Reply, Row
from ferryq.storage import replies, settlement
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.coordinator import UNSYNCED
from ferryq.storage.database import failing_fast
from ferryq.storage.database_source import DatabaseSource
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.maintenance import HeartbeatAnswer
from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.source import Interest, Outcomes
from ferryq.storage.wake_pipe import WakePipe


class BrokerSource:
    """A `Source` of a broker's deliveries, and of the messages that are parked in the database."""

    def __init__(self, parked: DatabaseSource, broker: Broker) -> None:
        self._parked, self._broker, self._catalog = parked, broker, Catalog()
        self.coordinator, self.database = parked.coordinator, parked.database
        self.ready, self.claims_with_commits = parked.ready, False
        self._interests: Mapping[str, Interest] = {}
        self._declarations = Declarations(-1, {})
        self._arrivals = WakePipe()
        self._receivers = Receivers(broker, self._arrivals.wake)
        self._relay = WorkerRelay(Relay(self.database, self._catalog, broker))
        self._last_settled, self._depth_polls = 0.0, Backoff()
        self._sweep_due = False
        self._parked_priorities: dict[str, set[int]] = {}
        self._checkpointed: dict[int, Row] = {}
        """The database's copies of running deliveries that have saved their progress."""
        self._receipted: WeakKeyDictionary[Connection, set[str]] = WeakKeyDictionary()
        """The receipts that each open batch has inserted."""
        self._settling = threading.Lock()
        """A timeout must not settle a message while its checkpoint is parking it."""

    def listen(self, interests: Mapping[str, Interest]) -> Listener:
        self._interests = interests
        self._relay.start()
        return BrokerListener(self.database.listen(), self._arrivals, self._receivers, self._relay)

    def heartbeat(self, queues: list[str]) -> HeartbeatAnswer:
        heartbeat = self._parked.heartbeat(queues)
        with self.database.connection() as connection:
            if not outbox.is_empty(connection):
                self._relay.wake()
            self._sweep_due = receipts.need_sweeping(connection)
        self._follow_declarations()
        for receiver in self._receivers.all():
            queue = receiver.queue
            if receiver.to_park():
                heartbeat.due[queue] = 0.0
            if (top := receiver.top()) is not None:
                heartbeat.tops[queue] = max(top, heartbeat.tops.get(queue, top))
        if self._sweep_due or self._unreported() is not None:
            # The worker calls `promote` once it is free to write.
            heartbeat.due[next(iter(self._interests))] = 0.0
        return heartbeat

    def _follow_declarations(self) -> None:
        if self._declarations.revision != self.coordinator.revision:
            with self.database.connection() as connection:
                self._declarations = declared = self._catalog.current(connection)
            queues = list(filter(is_carried, self._interests))
            self._broker.check(own_layout(declared, queue) for queue in queues)
            if any(declared[it].topic and declared[it].priority_rules for it in queues):
                self._broker.require("priority_rules on a subscription")
        self._receivers.follow(self._declarations, self._interests)

    def _unreported(self) -> dict[str, dict[str, HeldCounts]] | None:
        """Count what is held of each queue, or give None if that is what was last reported."""
        now = self.database.now()
        held = {it.queue: counts for it in self._receivers.all() if (counts := it.counts(now))}
        return None if held == self.coordinator.details.get(REPORT, {}) else held

    def promote(self, queue: str) -> float | None:
        if receiver := self._receivers.get(queue):
            self._park_unrunnable(receiver)
        if (held := self._unreported()) is not None:
            self.coordinator.describe({REPORT: held})
        if self._sweep_due:
            with self.coordinator.transaction(UNSYNCED) as connection:
                self._sweep_due = receipts.sweep(connection)
        due = self._parked.promote(queue)
        return self.database.now() if self._sweep_due else due

    def exhausted(self) -> bool:
        if self._receivers.opening:
            return False
        with self.database.connection() as connection:
            destinations = {self._declarations[queue].topic or queue for queue in self._interests}
            if self._relay.has_pending(connection, destinations, self._last_settled):
                return False
        return self._depth_polls.take_turn() and all(
            it.exhausted(self._broker.depth(it.layout)) for it in self._receivers.all()
        )

    def close(self) -> None:
        self._relay.stop()
        # Each return counts against a delivery limit, so what has come twice is not sent back.
        with suppress(StorageError), failing_fast():
            for receiver in self._receivers.all():
                receiver.new_priorities()
                self._park_unrunnable(receiver)
        self._receivers.close()
        self._arrivals.close()
        self._parked.close()

    # Claiming

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        parked = self._parked.heads(queue, kinds, depth)
        self._parked_priorities[queue] = {head.priority for head in parked}
        receiver = self._receivers.get(queue)
        return parked + receiver.heads(depth) if receiver else parked

    def allowance(self, queue: str) -> Allowance:
        if not (receiver := self._receivers.get(queue)):
            return self._parked.allowance(queue)
        # The other half of what a receiver may hold refills meanwhile.
        return Allowance(now=receiver.claimable(), ahead=receiver.capacity // 2)

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        # A position to resume from may be a delivery's, which would hide every parked row.
        takes = [take._replace(after=0) for take in takes]
        if not (receiver := self._receivers.get(queue)):
            return self._parked.claim(queue, takes, kinds, limit, room, durable=durable)
        self._park_unrunnable(receiver)
        rows: list[Row] = []
        for take in takes:
            if (most := min(take.limit, limit - len(rows))) <= 0 or room <= 0:
                break
            claimed = []
            if take.priority in self._parked_priorities.get(queue, ()):
                try:
                    claimed = self._parked.claim(queue, [take], kinds, most, room, durable=durable)
                except StorageError:
                    if rows:
                        return rows  # The next claim meets it again, with nothing in hand.
                    raise
            if not take.tenant:
                claimed += receiver.claim(take.priority, most - len(claimed), room - _size(claimed))
            rows, room = rows + claimed, room - _size(claimed)
        if not (durable or self.database.single_writer):  # They are for transacted handlers.
            self._look_for_receipts(receiver, rows)
        return rows

    def _look_for_receipts(self, receiver: Receiver, claimed: list[Row]) -> None:
        """Look ahead, while a batch runs, so that the next need not wait for its receipts."""
        if held := receiver.unsettled(claimed):
            with suppress(StorageError), self.database.connection() as connection:
                new = receipts.unreceipted(connection, receiver.queue, [it.row for it in held])
                for each in held:
                    each.looks_new = each.row.token in new

    # Parking

    def _park_unrunnable(self, receiver: Receiver) -> None:
        if held := receiver.to_park():
            with self.coordinator.transaction() as connection:
                copies = self._park(connection, receiver.queue, held)
            priorities = self._parked_priorities.setdefault(receiver.queue, set())
            priorities.update(row.priority for row in copies.values())
            receiver.complete(held)

    def _park(
        self, connection: Connection, queue: str, held: list[Held], claim: int = 0
    ) -> dict[str, Row]:
        window = self._declarations[queue].receipt_window
        return parking.park(connection, queue, [each.row for each in held], window, claim)

    def save(self, queue: str, row: Row) -> None:
        if stored := self._in_database(row):
            self._parked.save(queue, replace(stored, extras=row.extras))
            return
        # A broker cannot keep progress, so a delivery is parked at its first checkpoint.
        with self._settling:
            receiver = self._receivers.get(queue)
            if not receiver or not (held := receiver.unsettled([row])):
                return
            with self.ready.new_claim() as claim, self.database.transaction() as connection:
                # Nobody would recover the claim of a worker that has already been dismissed.
                if not connection.fetch("receipts.lock_worker", worker=self.coordinator.worker):
                    return
                copies = self._park(connection, queue, held, claim)
            if copy := copies.get(held[0].row.token):
                self._checkpointed[row.seq] = copy
            receiver.complete(held)

    def _in_database(self, row: Row) -> Row | None:
        """Give the row as the database has it, or None if only the broker has the message."""
        return self._checkpointed.get(row.seq) if isinstance(row, DeliveredRow) else row

    # Settling

    def unhandled(
        self, transaction: Connection, queue: str, rows: list[Row], *, pipelined: bool
    ) -> list[Row]:
        window, held = self._declarations[queue].receipt_window, self._held(queue, rows)
        all_look_new = all(each.looks_new for each in held)
        for each in held:
            each.looks_new = False  # If a racing worker fails this batch, its replay waits to know.
        if held and all_look_new and pipelined:
            fresh = {each.row.token for each in held}
            receipts.insert_later(transaction, queue, fresh, window)
        else:
            fresh = receipts.insert(transaction, queue, [it.row for it in held], window)
        self._receipted[transaction] = fresh
        return [row for row in rows if not isinstance(row, DeliveredRow) or row.token in fresh]

    def record(
        self, transaction: Connection, queue: str, rows: list[Row], answers: list[Reply]
    ) -> None:
        reached = [each.row.token for each in self._held(queue, rows)]
        if unreached := self._receipted[transaction].difference(reached):
            receipts.withdraw(transaction, queue, unreached)
        if stored := [row for row in rows if not isinstance(row, DeliveredRow)]:
            self._parked.record(transaction, queue, stored, answers)
        else:
            replies.store(transaction, answers)

    def _held(self, queue: str, rows: list[Row]) -> list[Held]:
        receiver = self._receivers.get(queue)
        return receiver.unsettled(rows) if receiver else []

    def confirm(self, queue: str, rows: list[Row]) -> None:
        self._note_settlement()
        if receiver := self._receivers.get(queue):
            receiver.complete(receiver.unsettled(rows))

    def settle(self, outcomes: Mapping[str, Outcomes]) -> None:
        self._note_settlement()
        with self._settling:
            parts = {queue: self._stored_part(each) for queue, each in outcomes.items()}
            if stored := {queue: part for queue, part in parts.items() if part != Outcomes()}:
                self._parked.settle(stored)
            for queue, each in outcomes.items():
                if receiver := self._receivers.get(queue):
                    self._settle_deliveries(receiver, each)
                for row in (*each.handled, *each.released, *(it.row for it in each.failures)):
                    self._checkpointed.pop(row.seq, None)

    def _note_settlement(self) -> None:
        self._last_settled = self.database.now()
        self._depth_polls.restart()

    def _stored_part(self, outcomes: Outcomes) -> Outcomes:
        """Give the part of some outcomes that the database's source must settle."""
        handled = list(filter(None, map(self._in_database, outcomes.handled)))
        if outcomes.replies and not handled:
            # Replies are stored with an acknowledgement, which finds nothing to delete here.
            handled = outcomes.handled
        failures = [
            replace(failure, row=row)
            for failure in outcomes.failures
            if (row := self._in_database(failure.row))
        ]
        released = list(filter(None, map(self._in_database, outcomes.released)))
        return Outcomes(handled, outcomes.replies, failures, released)

    def _settle_deliveries(self, receiver: Receiver, outcomes: Outcomes) -> None:
        queue = receiver.queue
        if failed := receiver.unsettled(failure.row for failure in outcomes.failures):
            with self.coordinator.transaction() as connection:
                copies = self._park(connection, queue, failed)
                failures = [
                    replace(failure, row=copies[failure.row.token])
                    for failure in outcomes.failures
                    if isinstance(failure.row, DeliveredRow) and failure.row.token in copies
                ]
                settlement.fail(connection, queue, failures)
        receiver.complete(failed + receiver.unsettled(outcomes.handled))
        if released := receiver.unsettled(outcomes.released):
            receiver.release(released)
            returned = {Notification("returned", queue, held.row.priority) for held in released}
            self.coordinator.on_commit(returned)


def _size(rows: list[Row]) -> int:
    return sum([len(row.body) for row in rows])
