"""One transaction shared by many messages, as steps: begin, call, record, commit or roll back."""

import os
import threading
from collections.abc import Iterator
from contextvars import Context
from itertools import groupby
from operator import itemgetter
from time import monotonic
from typing import Any, Literal, NoReturn

from ferryq.errors import TransactionError
from ferryq.message import Message
from ferryq.model.claims import NextClaim
from ferryq.model.rows import Reply, Row
from ferryq.policy.batching import BatchPlan, Closed
from ferryq.policy.scheduler.slot import Slot
from ferryq.storage.errors import TransientError
from ferryq.storage.options import TransactionOptions
from ferryq.worker.delivery import Call, Deliveries, rows_of
from ferryq.worker.failures import Failed, HandlerTimeout, Undeliverable, log, named_by
from ferryq.worker.handlers import Handler
from ferryq.worker.runner import Claimed, Services
from ferryq.worker.running_calls import Entry
from ferryq.worker.steps import Step, Steps, blocking
from ferryq.worker.wakeups import LOOK_EVERY

# For how long a batch keeps a database's only write lock from its own worker's claims.
WRITE_LOCK_TURN = 0.025


class HandlerRaised(Exception):
    """Carries a handler's error through the generators, which would change a StopIteration."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Batch:
    """One transaction's rows, and how far it has come with them."""

    def __init__(
        self,
        slot: Slot,
        plan: BatchPlan,
        rows: list[Row],
        deliveries: Deliveries,
        services: Services,
    ) -> None:
        self.queue, self.rows = slot.queue, rows
        self.batch_id: str | None = os.urandom(8).hex()
        self.handled: list[Row] = []
        self.undeliverable: list[Failed] = []
        self.unstarted: list[Row] = []
        self.closed: Closed | None = None
        """Why it stopped before its last row, if it did."""
        self.running: Row | None = None
        """The row whose handler is running, if that handler was given no other."""
        self.error: BaseException | None = None
        self.named: list[Row] = []
        """The rows that a list handler's `Retry` or `Reject` named."""
        self.transient: TransientError | None = None
        """Set if the error was the database's doing."""
        self.sender: Row | None = None
        """The row whose handler sent a pipelined write that failed."""
        self.claimed: Claimed | None = None
        """What the claim that travelled with its commit has brought."""
        self.pipeline_failed = self.notified = False
        self.began_at: float | None = None
        self.handling_seconds = self.round_trip_seconds = 0.0
        self._slot, self._plan = slot, plan
        self._deliveries, self._services, self._source = deliveries, services, services.source
        self._replies: list[Reply] = []
        self._repeats: set[int] = set()
        self._callers: list[Row | None] = []
        """The row behind each call so far."""
        self._listed: list[Message[Any]] = []
        """What the running list handler was given, which it cannot change."""
        self._is_connected = False
        self._next_look = 0.0
        self._ended_by: dict[None, str] = {}
        self._abort_done = threading.Event()

    def steps(self, entry: Entry | None) -> Steps:
        """Give the steps that commit the batch or else, with `error` set, roll it back."""
        try:
            yield from blocking(self._begin)
            yield from self._call_handlers(entry)
        except BaseException as error:
            self.error = error.error if isinstance(error, HandlerRaised) else error
        if entry:
            entry.untimed()
        if self._is_connected:
            yield from blocking(self._end)

    def _begin(self) -> None:
        plan, rules = self._plan, self._plan.rules
        self._transaction = self._source.database.acquire_for_batch(self.rows)
        self._is_connected = True
        self._transaction.begin(
            TransactionOptions(
                guarded=True,
                by_worker=True,
                isolation=rules.isolation,
                batch_of=self.queue if len(self.rows) > 1 else None,
                contended=plan.contended,
                timeout=rules.timeout,
                pipelined=plan.pipelined,
            )
        )
        self.began_at = monotonic()
        # A broker may deliver again what has been handled. Such rows are only settled.
        wanted = self._source.unhandled(
            self._transaction, self.queue, self.rows, pipelined=plan.pipelined
        )
        if len(wanted) < len(self.rows):
            self._repeats = {*map(id, self.rows)} - {*map(id, wanted)}

    def _call_handlers(self, entry: Entry | None) -> Steps:
        """Give each call a context and a `tx` that no other call shares."""
        transaction = self._transaction
        replier = self._services.replier(self.queue, self._deliveries)
        keeps_all = bool(replier.keep_results)
        timeout = self._plan.rules.timeout
        deadline = (self.began_at or 0) + timeout
        for handler, argument, row in self._calls():
            if entry:
                entry.running(row, timeout, deadline)
            self.running, context = row, Context()
            self._callers.append(row)
            tx = context.run(transaction.enter_handler)
            yield (call := Step(handler.function, (argument, tx), context, handler.is_async))
            try:
                is_as_before = transaction.exit_handler()
            finally:
                if call.error is not None:
                    if handler.takes_list:
                        self.named = named_by(call.error, rows_of(self._listed))
                    raise HandlerRaised(call.error)
            if not is_as_before:
                transaction.verify()
                self._next_look = 0.0
            if handler.takes_list:
                self._replies += replier.to_list(self._listed, call.result)
            elif row and (keeps_all or call.result is not None or row.extras is not None):
                self._replies += replier.to(row, call.result)

    def _calls(self) -> Iterator[tuple[Handler, Any, Row | None]]:
        """Give each handler with its argument and, if that comes from only one row, the row."""
        buffer, calls_for, repeats = self._slot.buffer, self._deliveries.calls, self._repeats
        gathered: list[Call] = []
        kind = None
        for place, row in enumerate(self.rows):
            if gathered and (row.parts or row.kind != kind) and not self._joins_list(row, gathered):
                yield from self._lists(gathered, None)
                gathered = []
            may_close = row.priority < buffer.barrier or monotonic() >= self._next_look
            if may_close and self._closes_before(place):
                self.unstarted = self.rows[place:]
                break
            try:
                calls = [] if repeats and id(row) in repeats else calls_for(row, self)
            except Undeliverable as error:
                self.undeliverable.append(self._deliveries.failed(row, error))
                if row.order_key and error.verdict.delay:  # The rest of its key must wait too.
                    self.unstarted = self.rows[place + 1 :]
                    break
                continue
            self.handled.append(row)
            if not (calls and calls[0][0].takes_list):
                for handler, message in calls:
                    yield handler, message, row
            elif row.parts:
                yield from self._lists(calls, row)
            else:
                gathered += calls
                kind = row.kind
        yield from self._lists(gathered, None)

    def _joins_list(self, row: Row, gathered: list[Call]) -> bool:
        return not row.parts and self._deliveries.handler(row) is gathered[0][0]

    def _lists(
        self, calls: list[Call], session: Row | None
    ) -> Iterator[tuple[Handler, Any, Row | None]]:
        for handler, group in groupby(calls, itemgetter(0)):
            messages = self._listed = [message for _, message in group]
            only = messages[0]._claimed if len(messages) == 1 else None
            yield handler, list(messages), session or only

    def _closes_before(self, place: int) -> bool:
        """Rules 2 and 6: decide between two messages whether to commit now."""
        slot, wakeups, row = self._slot, self._services.wakeups, self.rows[place]
        if monotonic() >= wakeups.next_look and not self._deliveries.has_async_batches:
            wakeups.let_loop_run()
        self._next_look = monotonic() + LOOK_EVERY
        elapsed, barrier = monotonic() - (self.began_at or 0) if place else 0, slot.buffer.barrier
        was_chosen = row is slot.rows[0] and barrier <= slot.chosen_over
        worker_waiting = slot.write_lock_wanted and elapsed > WRITE_LOCK_TURN
        self.closed = self._plan.closes_early(
            elapsed,
            stopping=self._services.stopping,
            overtaken=slot.recalled or (slot.buffer.is_below(row, barrier) and not was_chosen),
            writer_waiting=worker_waiting or (place > 0 and self._transaction.writer_waiting()),
        )
        if self._transaction.altered:
            self.closed = self.closed or Closed.CONNECTION_CHANGED
        return self.closed is not None

    def timeout_error(self) -> HandlerTimeout:
        waiting = self._transaction.keeps_thread_waiting
        return HandlerTimeout(self._plan.rules.timeout, keeps_thread_waiting=waiting)

    def _end(self) -> None:
        """These are one step, since each step of an `async def` batch is a trip to a thread."""
        try:
            if not self.error:
                self._record()
                self._commit()
        except BaseException as error:
            self.error = error
        if self.error:
            self._roll_back(self.error)
        self._finish()

    def _record(self) -> None:
        timeout = self._plan.rules.timeout
        self.handling_seconds = monotonic() - (self.began_at or 0)
        if self.handling_seconds > timeout or not self.decide("slot"):
            raise self.timeout_error()
        self.running = None
        if self.handled:
            self._source.record(self._transaction, self.queue, self.handled, self._replies)

    def _commit(self) -> None:
        if not self.handled:
            self._transaction.rollback()
            return
        notifications = set(self._transaction.notifications)
        if claim := self._next_claim():
            ready, kinds = self._source.ready, self._deliveries.kinds
            rows = ready.commit_and_claim(self._transaction, self.queue, kinds, claim)
            self.claimed = None if rows is None else Claimed(rows)
        else:
            self._transaction.commit()
        self.round_trip_seconds = self._transaction.round_trip_seconds
        self._source.confirm(self.queue, self.handled)
        self._services.wakeups.notify(notifications)
        self.notified = any(each.about != "reply" for each in notifications)

    def _next_claim(self) -> NextClaim | None:
        """Take the scheduler's next claim, unless work that is more urgent would wait for it."""
        slot = self._slot
        in_a_hurry = self.closed or slot.buffer.is_below(self.rows[-1], slot.buffer.barrier)
        return None if in_a_hurry else slot.buffer.take_next_claim()

    def _roll_back(self, error: BaseException) -> None:
        if self.decide("slot"):
            self.transient = self._transaction.blame(error)
            self._transaction.rollback()
            if (call := self._transaction.failed_call) is not None and self._plan.pipelined:
                self.pipeline_failed = True
                self.sender = self._callers[call] if call < len(self._callers) else None

    def _finish(self) -> None:
        """Give back the connection, and tell middleware how the transaction ended."""
        if not self.decide("slot"):
            self._abort_done.wait()
        for callback in self._source.database.release_after_batch(self._transaction):
            try:
                Context().run(callback, bool(self.handled) and not self.error)
            except BaseException as error:
                log.error("%s: %s after a batch ended", self.queue, type(error).__name__)

    def decide(self, who: Literal["slot", "loop"]) -> bool:
        """Tell whether it is for the caller to end the transaction. The first to ask does."""
        return self._ended_by.setdefault(None, who) == who

    @property
    def decided(self) -> bool:
        return bool(self._ended_by)

    def abort(self) -> None:
        """Roll back from another thread, while the batch's own is stuck in a handler."""
        try:
            self._transaction.abort()
        finally:
            self._abort_done.set()

    def checkpoint(self, row: Row, state: Any) -> NoReturn:
        raise TransactionError(
            "checkpoint() needs a plain handler: a transaction can neither pause nor keep "
            "progress through a rollback"
        )
