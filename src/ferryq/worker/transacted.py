"""A slot that runs batches, and carries out the rules' verdict when one rolls back."""

import logging
import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from ferryq.errors import Reject, Retry, StorageError
from ferryq.policy.batching import Abort, Closed
from ferryq.policy.priority import band
from ferryq.storage.link import Busy, ClaimLost, Trouble
from ferryq.storage.rows import Row, Setback, message_count
from ferryq.worker.batch import Batch
from ferryq.worker.desk import PAUSE_AFTER_OUTAGE
from ferryq.worker.failures import HandlerTimeout, diagnosis
from ferryq.worker.feed import Feed
from ferryq.worker.run import Run

PAUSE_AFTER_CONFLICT = 0.01
NO_COINCIDENCE = {Trouble.OUTAGE: 5, Trouble.ALLEGED_CONFLICT: 50}

log = logging.getLogger("ferryq")


class TransactedRun(Run):
    def __init__(self, feed: Feed, ended: Callable[[Run], None]) -> None:
        super().__init__(feed, ended)
        self.batch_started_at = self.started_at
        self.rows: list[Row] = []
        self._batch: Batch | None = None
        self._limit = 1
        self._replays: deque[Sequence[Row]] = deque()
        self._replaying = False
        self._setbacks: list[Setback] = []
        self._released: list[Row] = []
        self._stopped: list[Row] = []
        self._generation = 0
        """Grows when a stuck thread is left behind and another carries on."""

    @property
    def unstarted(self) -> list[Row]:
        rows, batch = self.rows, self._batch
        return rows[len(batch.handled) :] if batch and batch.rows is rows else rows

    def start(self) -> None:
        self._go_on(partial(self._serve, self._take()))

    def _go_on(self, job: Callable[[], None]) -> None:
        generation = self._generation = self._generation + 1
        self.desk.slots.run(job, then=partial(self._finish, generation))

    def _finish(self, generation: int) -> None:
        if generation != self._generation:
            return
        self._return([])
        if self._setbacks:
            self.desk.errands.append(partial(self.feed.set_back, self._setbacks))
        self.desk.errands.append(partial(self.feed.release, self._released))
        self.end()

    def _take(self) -> list[Row]:
        """The next batch: the transacted rows at the head of the buffer."""
        feed = self.feed
        rows: list[Row] = []
        self._limit = room = feed.batching.limit

        def delays(row: Row, first: Row) -> bool:
            slow = feed.lanes.strict and feed.batching.is_slow(min(room, len(feed.buffer) + 1))
            return slow and band(row.priority) != band(first.priority)

        with feed.taking, suppress(IndexError):
            while room > 0:
                row = feed.buffer.popleft()
                plain = not feed.only_batches and feed.deliveries.handler(row).rules is None
                if plain or (rows and row.priority < rows[0].priority and delays(row, rows[0])):
                    feed.buffer.appendleft(row)
                    break
                if row.parts and row.parts > room and rows:  # the batch is as full as it can be
                    feed.buffer.appendleft(row)
                    self._limit -= room
                    break
                rows.append(row)
                room -= row.parts or 1
        self.rows, self.held_bytes = rows, len(rows) * feed.mean_size
        return rows

    def _serve(self, rows: list[Row], *, yields: bool = True) -> None:
        while rows:
            settled = len(self._setbacks)
            committed = self._run_batch(rows, yields)
            if committed is None:
                return
            # Halving must get somewhere before urgent work may interrupt it, or it never would.
            yields = committed or len(self._setbacks) > settled
            if self._replays and not self.desk.stopping:
                rows = list(self._replays.popleft())
            else:
                rows = self._take() if committed and self._may_go_on() else []
                if rows and not (self.feed.buffer or self.desk.database.single_writer):
                    self.desk.wake()  # to claim ahead

    def _may_go_on(self) -> bool:
        desk, feed = self.desk, self.feed
        if self._replaying or self._setbacks or desk.stopping or desk.writer_wanted:
            return False
        full = len(feed.buffer) >= feed.batching.limit
        return full and not feed.batching.rules.concurrent and not desk.database.rest()

    def _run_batch(self, rows: list[Row], yields: bool) -> bool | None:
        """Whether it committed, or None if this run must end here."""
        database = self.desk.database
        self.batch_started_at = monotonic()
        try:
            link = database.acquire()
        except StorageError as error:
            self._give_up(rows, error)
            return None
        batch = self._batch = Batch(self.feed, link, rows, yields=yields)
        try:
            batch.run()
        except BaseException as error:
            if not batch.decide():
                self._close_scopes(batch, committed=False)
                batch.rolled_back.acquire()
                database.discard(link)
                return None
            trouble = link.blame(error)
            link.rollback()
            self._close_scopes(batch, committed=False)
            database.release(link)
            return self._rolled_back(batch, error, trouble)
        self._close_scopes(batch, committed=bool(batch.handled))
        database.release(link)
        return self._committed(batch)

    @staticmethod
    def _close_scopes(batch: Batch, committed: bool) -> None:
        try:
            batch.close_scopes(committed)
        except BaseException as error:
            log.error("%s: %s after a batch ended", batch.feed.name, type(error).__name__)

    def _committed(self, batch: Batch) -> bool | None:
        feed, rows = self.feed, batch.handled
        self._set_aside(batch)
        if rows:
            count, elapsed = message_count(rows), monotonic() - self.batch_started_at
            following = feed.next_row()
            plain_next = following is not None and not feed.deliveries.handler(following).rules
            closed = batch.closed or feed.batching.closes_at_end(
                count + len(batch.unfit), self._limit, plain_next=plain_next
            )
            overhead = elapsed - batch.handling_time + feed.claim_cost
            feed.batching.committed(count, batch.handling_time, overhead)
            feed.pace.observe(count, elapsed)
            now = self.desk.database.now()
            self.desk.errands.append(
                partial(self.desk.meter.committed, feed.name, rows, closed, now)
            )
        if batch.closed is None:
            return True
        unstarted = self._not_held_up(batch.rows[batch.reached :])
        if batch.closed is Closed.URGENT and not feed.one_batch_at_a_time:
            self._released += unstarted  # another slot may be claiming the urgent work already
        else:
            self._return(unstarted)
        if batch.closed is Closed.TIME:
            self.desk.errands.append(feed.flush)
        return None

    def _rolled_back(
        self, batch: Batch, error: BaseException, trouble: Trouble | None
    ) -> bool | None:
        self._set_aside(batch)
        rows = batch.rows
        if batch.unfit:
            aside = {id(row) for row in (*(s.row for s in batch.unfit), *batch.passed_over)}
            rows = self._not_held_up([row for row in rows if id(row) not in aside])
        if not batch.began_at and isinstance(error, Busy) and not trouble:
            self._return(rows)
            return None
        lost = isinstance(error, ClaimLost) or not batch.began_at
        if trouble in NO_COINCIDENCE and self._keeps_meeting(batch, trouble):
            trouble = None
        if trouble is Trouble.OUTAGE or (lost and not trouble):
            self._give_up(rows, error)
            return None

        cause = _cause(error, trouble)
        running = next((n for n, row in enumerate(rows) if row is batch.running), None)
        recovery = self.feed.batching.aborted(
            rows, cause, running, monotonic(), replay=self._replaying
        )
        self.desk.errands.append(self._count_rollback)
        self._replaying = True
        self._replays.extendleft(reversed(recovery.replays))
        if recovery.returned:
            self._return(recovery.returned)
        if recovery.at_fault:
            self._setbacks.append(self.feed.setback(recovery.at_fault, error))
            self._hold_up_successors([recovery.at_fault])
        if cause is Abort.CONFLICT:
            sleep(random.uniform(0, PAUSE_AFTER_CONFLICT))
        return False

    def _keeps_meeting(self, batch: Batch, trouble: Trouble) -> bool:
        """The same trouble time after time in one message's handler is that message's doing."""
        alone = trouble is Trouble.ALLEGED_CONFLICT and len(batch.rows) == 1
        suspect = batch.rows[0] if alone else batch.running
        if not suspect or self.desk.database.single_writer:
            return False
        last, count = self.feed.troubled
        count = count + 1 if last == (suspect.seq, trouble) else 1
        self.feed.troubled = (suspect.seq, trouble), count
        return count >= NO_COINCIDENCE[trouble]

    def _count_rollback(self) -> None:
        self.desk.meter.activities[self.feed.name].rollbacks += 1

    def _give_up(self, rows: list[Row], error: BaseException) -> None:
        """Nobody is to blame. If the commit did happen, the release finds nothing to release."""
        log.warning("%s: a batch is handed back uncharged: %s", self.feed.name, diagnosis(error))
        self._released += rows
        self._hold_up_successors(rows)
        if not isinstance(error, ClaimLost):
            sleep(PAUSE_AFTER_OUTAGE)

    def _set_aside(self, batch: Batch) -> None:
        self._setbacks += batch.unfit
        self._released += batch.passed_over
        self._hold_up_successors([setback.row for setback in batch.unfit if setback.delay])

    def _return(self, rows: Sequence[Row]) -> None:
        """Put rows, and the replays that were to follow them, back at the head of the buffer."""
        rows = [*rows, *(row for replay in self._replays for row in replay)]
        self._replays.clear()
        with self.feed.taking:
            self.feed.buffer.extendleft(reversed(rows))

    def _hold_up_successors(self, stopped: list[Row]) -> None:
        """Later messages of an order key must not run before one that has gone back."""
        if not any(row.order_key for row in stopped):
            return
        self._stopped += stopped
        self._replays = deque(filter(None, map(self._not_held_up, self._replays)))
        with self.feed.taking:
            if self.feed.only_batches:
                kept = self._not_held_up(self.feed.buffer)
                self.feed.buffer.clear()
                self.feed.buffer.extend(kept)

    def _not_held_up(self, rows: Sequence[Row]) -> list[Row]:
        stopped = sorted(self._stopped, key=lambda row: -row.seq)
        firsts = {row.order_key: row.seq for row in stopped if row.order_key}
        kept: list[Row] = []
        for row in rows:
            held_up = row.seq > firsts.get(row.order_key or "", row.seq)
            (self._released if held_up else kept).append(row)
        return kept

    def watch(self) -> None:
        batch = self._batch
        if batch and batch.deadline and not batch.decided and not self.abandoned:
            if (left := batch.deadline - monotonic()) > 0:
                self.desk.wake_in(left)
            elif batch.fate.acquire(blocking=False):
                self._go_on(partial(self._time_out, batch))

    def _time_out(self, batch: Batch) -> None:
        batch.abandon()
        self._rolled_back(batch, HandlerTimeout(self.feed.batching.rules.timeout), None)
        if self._replays:
            self._serve(list(self._replays.popleft()), yields=False)

    def abandon(self) -> None:
        if (batch := self._batch) and batch.began_at and batch.fate.acquire(blocking=False):
            self.abandoned = True
            self._go_on(batch.abandon)


def _cause(error: BaseException, trouble: Trouble | None) -> Abort:
    if trouble in (Trouble.CONFLICT, Trouble.ALLEGED_CONFLICT):
        return Abort.CONFLICT
    if isinstance(error, HandlerTimeout):
        return Abort.TIMEOUT
    return Abort.DECLINED if isinstance(error, Retry | Reject) else Abort.ERROR
