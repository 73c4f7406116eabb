"""A worker's messages when they are rows of the database that its handlers write to."""

from collections.abc import Mapping
from math import inf

from ferryq.model.claims import Allowance, Head, Take
from ferryq.model.rows import Reply, Row
from ferryq.policy.sizing import MOST_AHEAD
from ferryq.storage import (
    cancelling,
    debouncing,
    maintenance,
    order_keys,
    permits,
    replies,
    settlement,
)
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.coordinator import CLAIMS_PER_WORKER, UNSYNCED, Coordinator
from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.options import WORKERS
from ferryq.storage.ready_messages import ReadyMessages
from ferryq.storage.source import Interest, Outcomes


class DatabaseSource:
    """The `Source` of a database's own messages."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.database = coordinator, coordinator.database
        self.ready = ReadyMessages(coordinator)
        self.claims_with_commits = not self.database.single_writer

    def listen(self, interests: Mapping[str, Interest]) -> Listener:
        return self.database.listen()

    def heartbeat(self, queues: list[str]) -> maintenance.HeartbeatAnswer:
        first_claim = self.coordinator.worker * CLAIMS_PER_WORKER
        with self.database.connection() as connection:
            heartbeat = maintenance.heartbeat(
                connection,
                self.coordinator.worker,
                range(first_claim, first_claim + CLAIMS_PER_WORKER),
                self.database.now() + self.coordinator.lease,
                queues,
            )
        self.ready.release_doubtful()
        return heartbeat

    def close(self) -> None:
        self.database.close()

    # Claiming

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        return self.ready.heads(queue, kinds, depth)

    def allowance(self, queue: str) -> Allowance:
        return Allowance(now=inf, ahead=MOST_AHEAD)

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        return self.ready.claim(queue, takes, kinds, limit, room, durable=durable)

    def promote(self, queue: str) -> float | None:
        with self.database.connection() as connection:
            connection.catch_up()
            due, has_turns, tick_at = maintenance.outlook(connection, queue)
        if tick_at is not None and tick_at <= self.database.now():
            tick_at = self.coordinator.send_ticks(queue)
        is_due = due is not None and due <= self.database.now()
        if is_due or has_turns:
            with self.coordinator.transaction(UNSYNCED) as connection:
                if is_due:
                    due = maintenance.promote(connection, queue)
                if has_turns and order_keys.admit(connection, queue, debouncing.replace_waiting):
                    return self.database.now()
        return maintenance.earliest(due, tick_at)

    def exhausted(self) -> bool:
        return True

    def save(self, queue: str, row: Row) -> None:
        with self.database.transaction() as connection:
            saved = connection.write(
                "settlement.save",
                extras=row.extras,
                crashes=row.crashes,
                seq=row.seq,
                claim=row.claim,
            )
            if not saved:
                cancelling.raise_if_marked(connection, row)

    # Settling

    def unhandled(
        self, transaction: Connection, queue: str, rows: list[Row], *, pipelined: bool
    ) -> list[Row]:
        return rows

    def record(
        self, transaction: Connection, queue: str, rows: list[Row], answers: list[Reply]
    ) -> None:
        settlement.acknowledge_all(transaction, queue, rows)
        self._announce_places(transaction, queue)
        replies.store(transaction, answers)

    def _announce_places(self, connection: Connection, queue: str) -> None:
        if (limits := self.ready.limits.get(queue)) and limits.counts_places:
            connection.notifications.add(Notification("freed", queue))

    def confirm(self, queue: str, rows: list[Row]) -> None:
        """The commit has deleted them, so nothing is left to do."""

    def settle(self, outcomes: Mapping[str, Outcomes]) -> None:
        # A release that a server's crash undid would leave rows claimed by a worker that lives on.
        durable = not self.database.single_writer or any(
            each.handled or each.failures for each in outcomes.values()
        )
        with self.coordinator.transaction(WORKERS if durable else UNSYNCED) as connection:
            for queue, each in outcomes.items():
                self._announce_places(connection, queue)
                if each.handled:
                    each.cancelled |= settlement.acknowledge(connection, queue, each.handled)
                    replies.store(connection, each.replies)
                each.cancelled |= settlement.fail(connection, queue, each.failures)
                if each.released:
                    settlement.release(connection, queue, each.released)
                    limits = self.ready.limits.get(queue)
                    if limits and (rate := limits.rate_per_tenant):
                        permits.refund(connection, queue, rate, each.released)
