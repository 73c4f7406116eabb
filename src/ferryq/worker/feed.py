"""One queue as one pool sees it: what is ready in storage, and what is claimed but not started."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from time import monotonic

from ferryq.policy.batching import Batching
from ferryq.policy.lanes import Lanes
from ferryq.policy.ordering import Rank
from ferryq.policy.retry import REPEAT_SUSPECT
from ferryq.policy.sizing import Pace
from ferryq.storage.order_keys import Successor
from ferryq.storage.rows import Row, Setback, weight
from ferryq.storage.settlement import WORKER_DIED
from ferryq.worker import failures
from ferryq.worker.delivery import Deliveries
from ferryq.worker.desk import Desk
from ferryq.worker.handlers import PoolPlan, QueuePlan
from ferryq.worker.permits import Permits

CHEAP_SURVEY = 0.002
SURVEY_SPACING = 20  # times its cost, for a survey that has dead or foreign rows to pass
SURVEY_WHILE_CLAIMING = 0.05
STALE_BUFFER = 0.25
EVERYTHING: Rank = (1, 0)
"""A rank that overtakes any message."""


class Feed:
    def __init__(
        self, desk: Desk, queue: QueuePlan, pool: PoolPlan, place: int, batching: Batching
    ) -> None:
        self.desk, self.queue, self.name = desk, queue, queue.name
        self.place, self.batching = place, batching
        self.deliveries = Deliveries(queue.handlers, desk.database.now)
        self.lanes = Lanes(queue.aging, pool.band_weights)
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
        self.outages_in = 0, 0
        """The message that was running when a connection last broke, and how often in a row."""
        self.claim_cost = 0.0
        self.mean_size = 0
        """Of the bodies last claimed."""
        self.unsure = False
        """Whether storage may hold more than `lanes` knows of."""
        self.permits = Permits(desk, queue.name, queue.rate) if queue.rate else None
        transacted = [handler.rules is not None for handler in queue.handlers.values()]
        self.has_batches, self.only_batches = any(transacted), all(transacted)
        self._kinds = None if None in queue.handlers else [*filter(None, queue.handlers)]
        self._surveyed_at = self._filled_at = 0.0
        # One slow survey may be a busy machine; it takes two to space them out.
        self._survey_costs = deque([0.0], maxlen=2)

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
    def idle(self) -> bool:
        return not (self.buffer or self.lanes.levels or self.unsure)

    def arrived(self, priority: int) -> None:
        self.lanes.arrived(priority)
        self.unsure = True

    def pause(self, paused: frozenset[int]) -> bool:
        """Leave these priorities alone. Tells whether that is a change."""
        if (allowed := self.served - paused) == self.allowed:
            return False
        self.allowed, self.urgent, self.unsure = allowed, EVERYTHING, True
        self.lanes.surveyed([])
        self.flush()
        return True

    # Surveying

    def keep_fresh(self, survey_every: float) -> list[int]:
        """Give back a buffer that is not moving, and survey if it is time. Gives new priorities."""
        if self.buffer and monotonic() - self._filled_at > STALE_BUFFER:
            self.flush()
            self.pace.stalled()
        known = set(self.lanes.levels)
        confirming = self.unsure and not known and not self.buffer
        due_in = self._survey_due_in(0 if confirming else survey_every)
        if due_in > 0 or self.desk.writer_taken:
            self.desk.wake_in(due_in if due_in > 0 else survey_every)
            return []
        self._survey(1)
        return list(self.lanes.levels.keys() - known)

    def _survey_due_in(self, interval: float) -> float:
        if (cost := min(self._survey_costs)) > CHEAP_SURVEY:
            interval = max(interval, SURVEY_SPACING * cost)
        return self._surveyed_at + interval - monotonic()

    def _survey(self, wanted: int) -> None:
        started = monotonic()
        heads = self.desk.source.survey(self.name, self._kinds, self.lanes.survey_depth(wanted))
        self._surveyed_at, self.unsure = monotonic(), False
        self._survey_costs.append(self._surveyed_at - started)
        self.lanes.surveyed(head for head in heads if head.priority in self.allowed)
        for priority, level in self.lanes.levels.items() if self.queue.aging else ():
            if level.tenanted and (since := self.desk.source.oldest(self.name, priority)):
                level.ready_at = [since] * len(level.ready_at)
        if self.queue.targets:
            now = self.desk.database.now()
            for priority, level in self.lanes.levels.items():
                self.desk.meter.waited(self.name, priority, now - level.ready_at[0], now)

    # Claiming

    def appetite(self, free_slots: int, slots: int) -> int:
        """How many rows the buffer should hold."""
        starting = self.batching.limit if self.has_batches else free_slots
        if self.permits:
            return starting
        if self.only_batches:
            # Where claims overlap with batches, a longer one keeps nothing urgent waiting.
            reach = 1 if self.desk.database.single_writer else 4
            return starting * (1 + self.ahead(reach) // starting)
        return max(starting, free_slots + self.ahead(slots))

    def ahead(self, slots: int) -> int:
        return min(self.pace.ahead(slots), self.desk.source.most_ahead(self.name))

    def fill(self, wanted: int, above: float, room: int, rival: float = float("-inf")) -> int:
        """Claim up to `wanted` rows, more urgent than `above` and no less so than `rival`."""
        if not self.desk.may_write():
            return 0
        self.desk.settle()
        granted = self.permits.take(wanted) if self.permits else wanted
        if not granted:
            return 0
        started = monotonic()
        rows: list[Row] = []
        try:
            self._claim_into(rows, granted, max(above, rival - 1), room)
            self._follow_keys(rows, wanted, room)
        except BaseException:
            self.release(rows)
            raise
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
        return weight(rows)

    def _claim_into(self, rows: list[Row], wanted: int, above: float, room: int) -> None:
        source, lanes = self.desk.source, self.lanes
        tenants = partial(source.tenants, self.name, self._kinds)
        survey = self._survey_due_in(0 if self.unsure else SURVEY_WHILE_CLAIMING) <= 0
        surveyed, claimed = False, True
        while len(rows) < wanted and room > 0:
            if survey or (claimed and lanes.needs_fresh_survey):
                self._survey(wanted - len(rows))
                survey, surveyed = False, True
            limit, now = wanted - len(rows), self.desk.database.now()
            if not (takes := lanes.plan(limit, above, now, tenants)):
                break
            # A plain handler's effects cannot be rolled back, so its claim must outlast a crash.
            got = source.claim(
                self.name, takes, self._kinds, limit, room, durable=not self.only_batches
            )
            rows += lanes.claimed(takes, got, limit, now)
            claimed = bool(got)
            if len(rows) < wanted:
                room -= sum(len(row.body) for row in got)
        self.unsure |= room <= 0 or not (surveyed or lanes.levels)

    def _follow_keys(self, rows: list[Row], wanted: int, room: int) -> None:
        """Add the later messages of the rows' order keys, ahead of any that are less urgent."""
        if not any(map(attrgetter("order_key"), rows)):
            return
        lowest = rows[-1].priority
        urgent = [row for row in rows if row.priority > lowest] if self.lanes.strict else []
        end = len(urgent)
        if self._can_follow(urgent, wanted):
            rows[end:end] = self._successors(urgent, wanted - end, room, above=lowest)
        elif not self.lanes.levels and self._can_follow(rows, wanted):
            rows += self._successors(rows, wanted - len(rows), room, above=float("-inf"))

    def _can_follow(self, rows: list[Row], wanted: int) -> bool:
        """Later messages of an order key may share a batch only if batches run one at a time."""
        return (
            2 * len(rows) <= wanted
            and self.only_batches
            and (self.desk.database.single_writer or not self.batching.rules.concurrent)
            and not (self.permits or any(row.suspicion for row in rows))
            and any(row.order_key for row in rows)
        )

    def _successors(self, rows: list[Row], wanted: int, room: int, above: float) -> list[Row]:
        heads, now = [row for row in rows if row.order_key], self.desk.database.now()

        def may_follow(row: Successor) -> bool:
            return (
                row.priority in self.allowed
                and row.priority > above
                and (self._kinds is None or row.kind in self._kinds)
                and row.ready_at <= now
                and not row.suspicion
                and row.size <= room // wanted
            )

        each = -(-wanted // len(heads))
        return self.desk.source.claim_successors(self.name, heads, each, may_follow)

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

    def flush(self) -> None:
        rows = []
        with self.taking, suppress(IndexError):
            while True:
                rows.append(self.buffer.popleft())
        self.release(rows)

    def release(self, rows: list[Row]) -> None:
        if rows:
            self.desk.outcomes[self.name].released += rows
            self.lanes.returned([row for row in rows if row.priority in self.allowed])
