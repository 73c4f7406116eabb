"""One queue as one pool sees it: what is ready in storage, and what is claimed but not started."""

import threading
from collections import deque
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from time import monotonic

from ferryq.policy.batching import Batching
from ferryq.policy.lanes import Lanes
from ferryq.policy.ordering import QueueOrder, Rank
from ferryq.policy.priority import band
from ferryq.policy.retry import REPEAT_SUSPECT
from ferryq.policy.sizing import Pace
from ferryq.storage.rows import Row, Setback, message_count
from ferryq.storage.settlement import WORKER_DIED
from ferryq.worker import failures
from ferryq.worker.delivery import Deliveries
from ferryq.worker.desk import Desk
from ferryq.worker.permits import Permits
from ferryq.worker.plans import PoolPlan, QueuePlan
from ferryq.worker.successors import add_successors
from ferryq.worker.surveyor import Surveyor

SURVEY_WHILE_CLAIMING = 0.05
STALE_BUFFER = 0.25
EVERYTHING: Rank = (1, 0)
"""A rank that overtakes any message."""


class Feed:
    def __init__(
        self, desk: Desk, queue: QueuePlan, pool: PoolPlan, order: QueueOrder, batching: Batching
    ) -> None:
        self.desk, self.queue, self.name = desk, queue, queue.name
        self.place, self.batching = order.place(queue.name), batching
        self.deliveries = Deliveries(queue.handlers, desk.database.now)
        self.lanes = Lanes(queue.aging, order.band_weights)
        self.surveyor = Surveyor(desk, queue, self.lanes)
        self.pace = Pace()
        self.served = self.allowed = pool.priorities[queue.name]
        """`allowed` is `served` less what is paused."""
        self.buffer: deque[Row] = deque()
        self.taking = threading.Lock()
        """Held to take or return several rows of the buffer at once."""
        self.urgent: Rank | None = None
        """The most urgent arrival since the last claim. Slots stop at a row that it overtakes."""
        self.low_water = -1
        """The buffer's length at which a slot wakes the dispatcher to claim more."""
        self.backlog_at: int | None = None
        """The lowest priority of the last claim, if that left more behind."""
        self.troubled: tuple[object, int] = None, 0
        """The message and the trouble that last ended a batch, and how often in a row."""
        self.claim_cost = 0.0
        self.mean_size = 0
        """Of the bodies last claimed."""
        self.cut_in: list[Row] = []
        """Urgent rows, claimed while the batch that they overtake was still closing."""
        self.permits = Permits(desk, queue.name, queue.rate) if queue.rate else None
        transacted = [handler.rules is not None for handler in queue.handlers.values()]
        self.has_batches, self.only_batches = any(transacted), all(transacted)
        self.one_batch_at_a_time = desk.database.single_writer or not batching.rules.concurrent
        self._order = order
        self._filled_at = 0.0

    def rank(self, row: Row) -> Rank:
        return self.place, self.lanes.effective(
            row.priority, row.ready_at, self.desk.database.now()
        )

    def overtaken(self, row: Row) -> bool:
        urgent = self.urgent
        return (
            urgent is not None and urgent > (self.place, row.priority) and urgent > self.rank(row)
        )

    def overtake(self, rank: Rank) -> None:
        self.urgent = max(self.urgent or rank, rank)

    def let_plain_ahead(self) -> None:
        """While no batch can open, a plain message need not wait behind transacted ones."""
        with self.taking, suppress(StopIteration, ValueError):
            plain = next(
                row for row in self.buffer.copy() if not self.deliveries.handler(row).rules
            )
            self.buffer.remove(plain)
            self.buffer.appendleft(plain)

    def next_row(self) -> Row | None:
        try:
            return self.buffer[0]
        except IndexError:
            return None

    def top(self, now: float) -> int | None:
        """The urgency of the best message that could start."""
        tops = [self.rank(row)[1]] if (row := self.next_row()) else []
        if self.lanes.levels and not (self.permits and self.permits.exhausted(now)):
            tops.append(self.lanes.top(now))
        return max(tops, default=None)

    @property
    def bands(self) -> set[str]:
        return set(map(band, self.lanes.levels))

    @property
    def holds_its_turn(self) -> bool:
        return (row := self.next_row()) is not None and not self.overtaken(row)

    @property
    def idle(self) -> bool:
        return not (self.buffer or self.lanes.levels or self.surveyor.unsure)

    def arrived(self, priority: int) -> None:
        self.surveyor.heard_of(priority, was_idle=self.idle)

    def pause(self, paused: frozenset[int]) -> bool:
        """Leave these priorities alone. Tells whether that is a change."""
        if (allowed := self.served - paused) == self.allowed:
            return False
        self.allowed, self.urgent, self.surveyor.unsure = allowed, EVERYTHING, True
        self.lanes.surveyed([])
        self.flush()
        return True

    def keep_fresh(self, survey_every: float) -> list[int]:
        """Give back a buffer that is not moving, and survey if it is time. Gives new priorities."""
        if self.buffer and monotonic() - self._filled_at > STALE_BUFFER:
            self.flush()
            self.pace.stalled()
        known = set(self.lanes.levels)
        confirming = self.surveyor.unsure and not known and not self.buffer
        due_in = self.surveyor.due_in(0 if confirming else survey_every)
        if due_in > 0 or self.desk.writer_taken:
            self.desk.wake_in(due_in if due_in > 0 else survey_every)
            return []
        self.surveyor.survey(self.allowed)
        return list(self.lanes.levels.keys() - known)

    # Claiming

    def appetite(self, free_slots: int, slots: int) -> int:
        """How many rows the buffer should hold."""
        starting = self.batching.limit if self.has_batches else free_slots
        if self.permits:
            return starting
        if self.only_batches:
            # Where claims overlap with batches, a longer one keeps nothing urgent waiting.
            reach = 1 if self.desk.database.single_writer else 12
            return starting * (1 + self.ahead(reach) // starting)
        return max(starting, free_slots + self.ahead(slots))

    @property
    def low(self) -> bool:
        """Whether the buffer would run dry before a claim that began now had ended."""
        if not (held := self.buffer.copy()):
            return True
        return self.pace.quick(len(held), within=self.claim_cost) and not (
            self.urgent and any(map(self.overtaken, held))
        )

    def ahead(self, slots: int) -> int:
        return min(self.pace.ahead(slots), self.desk.source.most_ahead(self.name))

    def fill(self, wanted: int, above: float, room: int, rival: float = float("-inf")) -> None:
        """Claim up to `wanted` rows, more urgent than `above` and no less so than `rival`."""
        if not self.desk.may_write():
            return
        self.desk.settle()
        wanted = max(self.desk.source.claimable(self.name, wanted), 0 if self.buffer else 1)
        granted = self.permits.take(wanted) if self.permits and wanted else wanted
        if not granted:
            return
        started = monotonic()
        rows: list[Row] = []
        try:
            self._claim_into(rows, granted, max(above, rival - 1), room)
            add_successors(self, rows, wanted, room, above)
        except BaseException:
            self.release(rows)
            raise
        finally:
            self._order.served(self.name, message_count(rows))
        if above == float("-inf"):
            self.backlog_at = rows[-1].priority if len(rows) >= wanted else None
        if rows:
            self.mean_size = sum(map(len, map(attrgetter("body"), rows))) // len(rows)
            self._filled_at = monotonic()
            self.claim_cost = self._filled_at - started
        fit = list(self._screened(rows)) if any(map(attrgetter("suspicion"), rows)) else rows
        with self.taking:
            self.buffer.extend(fit)
        if self.permits:
            self.permits.adjust(granted, rows)

    def _claim_into(self, rows: list[Row], wanted: int, above: float, room: int) -> None:
        source, lanes = self.desk.source, self.lanes
        tenants = partial(source.tenants, self.name, self.queue.kinds)
        survey = self.surveyor.due_in(0 if self.surveyor.unsure else SURVEY_WHILE_CLAIMING) <= 0
        surveyed, claimed = False, True
        while len(rows) < wanted and room > 0:
            if survey or (claimed and lanes.needs_fresh_survey):
                self.surveyor.survey(self.allowed, wanted - len(rows))
                survey, surveyed = False, True
            limit, now = wanted - len(rows), self.desk.database.now()
            if not (takes := lanes.plan(limit, above, now, tenants)):
                break
            # A plain handler's effects cannot be rolled back, so its claim must outlast a crash of
            # a database server that this process survives.
            got = source.claim(
                self.name, takes, self.queue.kinds, limit, room, durable=not self.only_batches
            )
            rows += lanes.claimed(takes, got, limit, now)
            claimed = bool(got)
            if len(rows) < wanted:
                room -= sum(len(row.body) for row in got)
        self.surveyor.unsure |= room <= 0 or not (surveyed or lanes.levels)
        if self.surveyor.unsure:
            self.desk.wake_in(0.01 if rows else 0)

    def _screened(self, rows: list[Row]) -> Iterable[Row]:
        for row in rows:
            if row.suspicion < REPEAT_SUSPECT:
                yield row
            elif row.attempts >= self.queue.retries.attempts:
                dead = self.setback(row, failures.Unfit.discarded(WORKER_DIED))
                self.desk.outcomes[self.name].setbacks.append(dead)
            else:
                self.desk.suspects.append((self, row))

    # Handing back

    def setback(self, row: Row, error: BaseException) -> Setback:
        setback = failures.setback(self.name, row, error, self.queue.retries)
        if self.desk.plan.on_error and setback.charged:
            self.desk.plan.on_error(error)
        return setback

    def set_back(self, setbacks: list[Setback]) -> None:
        self.desk.outcomes[self.name].setbacks += setbacks
        if any(setback.charged and setback.delay == 0 for setback in setbacks):
            self.urgent = EVERYTHING  # a retry keeps its place, ahead of what is claimed

    def give_way(self) -> None:
        """Hand back the buffer, apart from what has cut in and is still the most urgent."""
        held = set(map(id, self.buffer.copy()))
        kept = self.cut_in
        if not all(id(row) in held and not self.overtaken(row) for row in kept):
            kept = []
        self.flush(keep=set(map(id, kept)))
        self.buffer.extend(kept)
        self.pace.interrupted()

    def flush(self, keep: Container[int] = ()) -> None:
        rows, self.cut_in = [], []
        with self.taking, suppress(IndexError):
            while True:
                rows.append(self.buffer.popleft())
        self.release([row for row in rows if id(row) not in keep])

    def release(self, rows: list[Row]) -> None:
        if rows:
            self.desk.outcomes[self.name].released += rows
            self._order.returned(self.name, message_count(rows))
            self.lanes.returned([row for row in rows if row.priority in self.allowed])
