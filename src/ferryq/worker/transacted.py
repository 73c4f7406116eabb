"""A slot that runs batches, one after another for as long as nothing needs deciding."""

from functools import partial
from time import monotonic

from ferryq.errors import Reject, Retry, StorageError, Unavailable
from ferryq.model.rows import Row, message_count
from ferryq.policy.batching import Abort, BatchPlan, Closed
from ferryq.policy.retry import Verdict
from ferryq.policy.scheduler.slot import Commit, Rollback, Slot
from ferryq.storage.errors import ClaimLost, TransientError
from ferryq.worker import executors
from ferryq.worker.batch import Batch
from ferryq.worker.delivery import Deliveries
from ferryq.worker.failures import Failed, HandlerTimeout, Undeliverable
from ferryq.worker.runner import Committed, Ended, OnEventLoop, Runner, Services
from ferryq.worker.steps import Steps

WAIT_FOR_CANCEL = Verdict(charged=False, delay=5.0)
CAUSES = {
    TransientError.CONFLICT: Abort.CONFLICT,
    TransientError.ALLEGED_CONFLICT: Abort.ALLEGED_CONFLICT,
    TransientError.OUTAGE: Abort.OUTAGE,
}


class TransactedRunner(Runner):
    """Runs a slot's batches on a thread."""

    def __init__(
        self, slot: Slot, plan: BatchPlan, deliveries: Deliveries, services: Services
    ) -> None:
        super().__init__(slot, deliveries, services)
        self._plan = plan
        self._batch = Batch(slot, plan, slot.rows, deliveries, services)
        self._outcome: Ended | None = None

    def steps(self) -> Steps:
        repeats = self._plan.repeats
        while True:
            batch, started_at = self._batch, monotonic()
            yield from batch.steps(self._entry)
            if not batch.decide("slot"):
                return
            if batch.claimed:
                self._reports.append(batch.claimed)
            if batch.error:
                self._outcome = self._rolled_back(batch, batch.error, batch.running)
                return
            self._committed(batch, monotonic() - started_at)
            repeats -= 1
            if not (repeats and (rows := self._next_batch(batch))):
                interrupted = batch.closed is not None
                self._outcome = Ended(batch.unstarted, batch.undeliverable, interrupted)
                return
            self._batch = Batch(self.slot, self._plan, rows, self._deliveries, self._services)

    def _end(self) -> None:
        if self._batch.decide("slot"):
            self._report(self._outcome or Ended(self._batch.rows))

    def _committed(self, batch: Batch, seconds: float) -> None:
        if batch.handled:
            cost = Commit(
                message_count(batch.handled),
                batch.handling_seconds,
                seconds,
                batch.round_trip_seconds,
            )
            closed = batch.closed or self._why_no_more(cost.messages + len(batch.undeliverable))
            at = self._services.source.database.now()
            self._reports.append(Committed(batch.handled, closed, cost, at))

    def _why_no_more(self, held: int) -> Closed:
        following = self.slot.buffer.first()
        return self._plan.closed_at_end(
            held,
            plain_next=following is not None and not self._deliveries.is_transacted(following),
            session_next=following is not None and following.parts is not None,
        )

    def _next_batch(self, last: Batch) -> list[Row]:
        """Going through the loop between two quick batches would cost a tenth of the rate."""
        slot, services = self.slot, self._services
        has_news = last.unstarted or last.undeliverable or last.notified
        must_end = slot.recalled or slot.write_lock_wanted or services.stopping
        if has_news or must_end or services.source.database.rest():
            return []
        rows = slot.buffer.take_batch(self._plan, only_if_full=True)
        if len(slot.buffer) <= slot.buffer.low_water:
            services.wakeups.wake()
        return rows

    def _rolled_back(self, batch: Batch, error: BaseException, running: Row | None) -> Ended:
        failed, cause = list(batch.undeliverable), _cause(batch, error)
        if cause is Abort.NAMED:
            failed += [self._deliveries.failed(row, error) for row in batch.named]
        set_aside = {id(each.failure.row) for each in failed}
        rows = [row for row in batch.rows if id(row) not in set_aside]
        if cause is Abort.NAMED:
            running = None
        elif cause is Abort.PIPELINED_WRITE:
            running = batch.sender
        elif len(rows) == 1 and cause is not Abort.OUTAGE:
            running = rows[0]
        place = next((place for place, row in enumerate(rows) if row is running), None)
        accused = self._deliveries.failed(running, error) if running else None
        fatal = accused is not None and accused.failure.delay is None
        outcome = Ended(
            failed=failed, rollback=Rollback(rows, cause, place, fatal), accused=accused
        )
        if cause is Abort.OUTAGE:
            outage = Unavailable("the database became unavailable")
            outcome.error = error if isinstance(error, StorageError) else outage
        return outcome

    def enforce_timeout(self) -> None:
        batch, timeout = self._batch, self._plan.rules.timeout
        if batch.began_at is None or batch.decided:
            self._services.wakeups.wake_in(timeout / 4)
        elif (left := batch.began_at + timeout - monotonic()) > 0:
            self._services.wakeups.wake_in(left)
        elif batch.decide("loop"):
            self._abort(batch, self._rolled_back(batch, batch.timeout_error(), batch.running))

    @property
    def unfinished(self) -> list[Row]:
        return [] if self._batch.decided else list(self._batch.handled)

    def abandon(self) -> None:
        self._interrupt(self._batch)

    def stop_if_cancelled(self) -> None:
        batch = self._batch
        if any(map(self._deliveries.is_cancelled, batch.handled)):
            self._interrupt(batch)

    def make_way(self, seq: int) -> None:
        batch = self._batch
        if row := next((row for row in batch.rows if row.seq == seq), None):
            # Should the cancel never come, the message runs again.
            waiting = Undeliverable("it made way for a cancel", WAIT_FOR_CANCEL)
            self._interrupt(batch, self._deliveries.failed(row, waiting))

    def _interrupt(self, batch: Batch, failed: Failed | None = None) -> None:
        """Roll back an open batch, whose rows but the one that `failed` run again uncharged."""
        if batch.began_at is not None and not batch.decided and batch.decide("loop"):
            rest = [row for row in batch.rows if not (failed and row is failed.failure.row)]
            self._abort(batch, Ended(rest, [failed] if failed else [], interrupted=True))

    def _abort(self, batch: Batch, outcome: Ended) -> None:
        executors.left_behind.set()
        self._services.executors.on_thread(batch.abort, then=partial(self._report, outcome))


class AsyncTransactedRunner(OnEventLoop, TransactedRunner):
    """Runs a slot's batches as a task on the event loop."""

    def _abort(self, batch: Batch, outcome: Ended) -> None:
        self._task.cancel()
        super()._abort(batch, outcome)


def _cause(batch: Batch, error: BaseException) -> Abort:
    if batch.transient:
        return CAUSES[batch.transient]
    if batch.began_at is None or isinstance(error, ClaimLost):
        return Abort.OUTAGE
    if batch.pipeline_failed:
        return Abort.PIPELINED_WRITE
    if isinstance(error, HandlerTimeout):
        return Abort.TIMEOUT
    if batch.named:
        return Abort.NAMED
    return Abort.DECLINED if isinstance(error, Retry | Reject) else Abort.ERROR
