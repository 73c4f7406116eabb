"""Starting the slots that the scheduler asks for, and telling it what they report."""

import random
from time import monotonic
from typing import NamedTuple

from ferryq.model.rows import Row
from ferryq.policy.batching import Abort
from ferryq.policy.scheduler.scheduler import Scheduler
from ferryq.policy.scheduler.slot import Outcome, Slot
from ferryq.worker.delivery import Deliveries
from ferryq.worker.errors import StorageErrors
from ferryq.worker.failures import Failed, log
from ferryq.worker.handlers import Form
from ferryq.worker.lists import AsyncListRunner, ListRunner
from ferryq.worker.meter import Meter
from ferryq.worker.plain import AsyncRunner, PlainRunner
from ferryq.worker.runner import (
    Claimed,
    Committed,
    Ended,
    Handled,
    Paused,
    Returned,
    Runner,
    Services,
)
from ferryq.worker.settlement import Settlement
from ferryq.worker.transacted import AsyncTransactedRunner, TransactedRunner

LONGEST_PAUSE_AFTER_CONFLICT = 0.01
PLAIN_RUNNERS = {
    Form.PLAIN: PlainRunner,
    Form.ASYNC: AsyncRunner,
    Form.PLAIN_MANY: ListRunner,
    Form.ASYNC_MANY: AsyncListRunner,
}


class Straggler(NamedTuple):
    """Given-up messages with an order key or a place, kept until their handler returns.

    Otherwise the key's later messages would run beside it, or more handlers than a limit allows.
    """

    rows: list[Row]
    failed: list[Failed]
    since: float


class Slots:
    """The running slots, each with its runner. Only the worker's loop calls it."""

    def __init__(
        self,
        scheduler: Scheduler,
        deliveries: dict[str, Deliveries],
        services: Services,
        settlement: Settlement,
        meter: Meter,
        errors: StorageErrors,
    ) -> None:
        self.running: dict[Slot, Runner] = {}
        self.stragglers: dict[Runner, Straggler] = {}
        self._scheduler, self._deliveries, self._services = scheduler, deliveries, services
        self._settlement, self._meter, self._errors = settlement, meter, errors

    def start(self, slot: Slot) -> None:
        deliveries = self._deliveries[slot.queue]
        runner: Runner
        if slot.batch and deliveries.has_async_batches:
            runner = AsyncTransactedRunner(slot, slot.batch, deliveries, self._services)
        elif slot.batch:
            runner = TransactedRunner(slot, slot.batch, deliveries, self._services)
        else:
            form = deliveries.handler(slot.rows[0]).form
            runner = PLAIN_RUNNERS[form](slot, deliveries, self._services)
        self.running[slot] = runner
        runner.start()
        runner.enforce_timeout()

    def resume(self, slot: Slot) -> None:
        self.running[slot].resume()

    def abandon(self) -> None:
        for runner in self.running.values():
            for row in runner.unfinished:
                log.warning("%s: message %r is handed back unfinished", runner.slot.queue, row.id)
            runner.abandon()

    def make_way(self, seq: str) -> None:
        for runner in self.running.values() if seq.isdecimal() else ():
            runner.make_way(int(seq))

    def collect(self) -> None:
        """Enforce the timeouts, and pass on all that the slots have reported."""
        for runner in [*self.running.values(), *self.stragglers]:
            runner.enforce_timeout()
            if self._services.cancelled:
                runner.stop_if_cancelled()
            self._scheduler.progressed(runner.slot, runner.current)
            for report in runner.reports():
                match report:
                    case Handled():
                        self._handled(runner.slot, report)
                    case Committed():
                        self._committed(runner.slot, report)
                    case Claimed():
                        self._scheduler.claimed_with_commit(runner.slot, report.rows)
                    case Paused() if runner.slot in self.running:
                        self._scheduler.paused(runner.slot)
                    case Ended():
                        self._ended(runner, report)
                    case Returned() if runner in self.stragglers:
                        self._returned(runner.slot.queue, self.stragglers.pop(runner))

    def _handled(self, slot: Slot, report: Handled) -> None:
        self._settlement.acknowledge(slot.queue, report.rows, report.replies)
        self._scheduler.handled(slot, report.rows, report.seconds)

    def _committed(self, slot: Slot, report: Committed) -> None:
        self._meter.committed(slot.queue, report.rows, report.closed, report.cost, report.at)
        self._scheduler.committed(slot, report.rows, report.cost)

    def _ended(self, runner: Runner, report: Ended) -> None:
        slot, failed = runner.slot, list(report.failed)
        del self.running[slot]
        at_fault = report.rollback and self._scheduler.rolled_back(slot, report.rollback)
        if at_fault and report.accused:
            failed.append(report.accused)
        failures = [each.failure for each in failed]
        outcome = Outcome(
            report.unstarted,
            failures,
            report.interrupted,
            report.to_halve,
            bool(report.still_running),
        )
        self._scheduler.finished(slot, outcome)
        if report.still_running:
            self.stragglers[runner] = Straggler(report.still_running, failed, monotonic())
        else:
            self._settlement.fail(slot.queue, failed)
        if report.error and not at_fault:
            self._errors.batch_failed(slot.queue, report.error)
        elif report.rollback:
            self._meter.rolled_back(slot.queue)
            if report.rollback.cause in (Abort.CONFLICT, Abort.ALLEGED_CONFLICT):
                self._scheduler.suspend(slot.queue, random.uniform(0, LONGEST_PAUSE_AFTER_CONFLICT))

    def _returned(self, queue: str, straggler: Straggler) -> None:
        self._settlement.fail(queue, straggler.failed)
        failed = {each.failure.row.seq for each in straggler.failed}
        if others := [row for row in straggler.rows if row.seq not in failed]:
            self._settlement.release(queue, others)
