"""A worker's one loop: collect what slots report, settle, maintain, schedule, and sleep."""

import threading
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from functools import partial
from math import inf
from time import monotonic, process_time, sleep

from ferryq.errors import StorageError
from ferryq.policy.scheduler import commands
from ferryq.policy.scheduler.scheduler import Scheduler
from ferryq.storage import history
from ferryq.storage.errors import Busy, Outdated
from ferryq.storage.source import Interest, Source
from ferryq.worker.claims import Claims
from ferryq.worker.delivery import Deliveries
from ferryq.worker.errors import PASSING, RETRY_WHEN_BUSY, StorageErrors
from ferryq.worker.executors import Executors
from ferryq.worker.failures import log
from ferryq.worker.heartbeat import Heartbeat
from ferryq.worker.maintenance import Maintenance
from ferryq.worker.message_log import FailureLog
from ferryq.worker.meter import Meter
from ferryq.worker.plans import WorkerPlan
from ferryq.worker.runner import Services
from ferryq.worker.settlement import Settlement
from ferryq.worker.slots import Slots
from ferryq.worker.takeover import take_over
from ferryq.worker.wakeups import Wakeups

LONGEST_SLEEP = 1.5
SHUTDOWN_TIMEOUT = 3.0


class Loop:
    """Drives a worker. Its thread is the only one that calls the scheduler."""

    def __init__(self, plan: WorkerPlan, source: Source, executors: Executors) -> None:
        self._plan, self._source, self._wakeups = plan, source, Wakeups()
        self._services = services = Services(source, executors, self._wakeups, plan.supervision)
        now = source.database.now
        deliveries = {
            name: Deliveries(queue, now, services.cancelled) for name, queue in plan.queues.items()
        }
        # A process that is to be recycled counts its claims, so they must all pass the loop.
        is_counted = plan.supervision and plan.supervision.claims_left is not None
        carries = source.claims_with_commits and not is_counted
        traits = {
            name: each.traits(lingers=not plan.drains, claims_with_commits=carries)
            for name, each in deliveries.items()
        }
        self._scheduler = scheduler = Scheduler(
            plan.pools,
            traits,
            single_writer=source.database.single_writer,
            most_slots=plan.most_slots,
        )
        self.meter = meter = Meter(plan.queues, source.coordinator)
        self._failure_log = failure_log = FailureLog(plan.sentry)
        self._errors = errors = StorageErrors(scheduler, drains=plan.drains)
        self._settlement = Settlement(
            services, scheduler.write_lock, meter, failure_log, errors, plan.on_error
        )
        self.slots = Slots(scheduler, deliveries, services, self._settlement, meter, errors)
        self._claims = Claims(scheduler, source, plan, meter)
        self._maintenance = Maintenance(plan, scheduler, services, meter, failure_log, errors)
        self._heartbeat = Heartbeat(scheduler, services, self._maintenance, plan.queues)
        self._deliveries = deliveries
        self._lifespans = ExitStack()
        self._history_at = monotonic() + history.WRITTEN_EVERY
        self._worked = True
        self._deadlines = [inf]
        """Appended to, so that one `stop` cannot undo another that interrupts it."""
        source.coordinator.on_commit = self._wakeups.notify

    def open(self) -> None:
        """Connect, listen and enter the lifespans, so that a wrong setting fails here."""
        plan, priorities = self._plan, self._scheduler.priorities
        interests = {
            name: Interest(queue.kinds, plan.at_once(name), partial(priorities, name))
            for name, queue in plan.queues.items()
        }
        try:
            self._wakeups.listener = self._source.listen(interests)
            self._heartbeat.start()
            with suppress(*PASSING):  # The loop tries again.
                self._tell_time()
                self._heartbeat.beat_if_due()
            for lifespan in plan.lifespans:
                manager = lifespan()
                if isinstance(manager, AbstractAsyncContextManager):
                    manager = self._services.executors.holding(manager)
                self._lifespans.enter_context(manager)
        except BaseException:
            self._close()
            raise

    def run(self) -> None:
        """Work until `stop` is called or, in a drain, until nothing is ready."""
        try:
            self._run_until_stopped()
        except BaseException:
            self.stop(0 if self._services.stopping else self._plan.grace)
            self._run_until_stopped()
            raise
        finally:
            self._close()
        if self._errors.fatal:
            raise self._errors.fatal

    def stop(self, grace: float) -> None:
        """Stop claiming, and give running handlers `grace` seconds. Safe in a signal handler."""
        self._deadlines.append(monotonic() + grace)
        self._services.stopping = True
        self._wakeups.wake()

    def _run_until_stopped(self) -> None:
        while not self._services.stopping:
            self._step()
            self._wakeups.wait(LONGEST_SLEEP)
        if self.slots.running and (grace := min(self._deadlines) - monotonic()) > 0:
            log.info("stopping; running handlers have %.0f s to finish", grace)
        while monotonic() < (deadline := min(self._deadlines)) + SHUTDOWN_TIMEOUT:
            if monotonic() >= deadline:
                self.slots.abandon()
            self._step()
            if not self.slots.running and (self._settlement.done or self._errors.fatal):
                return
            self._wakeups.wait(0.02)
        log.warning("stopped without settling; the messages return when the lease lapses")

    def _step(self) -> None:
        self._tell_time()
        self._failure_log.summarize(monotonic())
        self.slots.collect()
        self._receive()
        self._wakeups.handled()
        if self._services.stopping:
            self._scheduler.stop()
            self._schedule()  # This only resumes and releases, which must not wait for storage.
        if monotonic() < self._errors.retry_at:
            self._wakeups.wake_at(self._errors.retry_at)
            return
        try:
            self._use_storage()
            self._errors.worker_succeeded()
        except Busy:
            self._wakeups.wake_in(RETRY_WHEN_BUSY)
        except Outdated:
            self._heartbeat.declarations_changed()
            self._wakeups.wake_in(0)
        except StorageError as error:
            self._errors.worker_failed(error)
            self._maintenance.reconnected()
            self._heartbeat.hurry()
            self._wakeups.wake_at(self._errors.retry_at)
        if self._errors.fatal and not self._services.stopping:
            self.stop(self._plan.grace)

    def _use_storage(self) -> None:
        """Settle, maintain and schedule. Each may make messages ready, which the next must know."""
        self._heartbeat.beat_if_due()
        if supervision := self._plan.supervision:
            coordinator = self._source.coordinator
            take_over(supervision.predecessors, coordinator, self._deliveries, self._settlement)
        for release in self._scheduler.releases():
            self._settlement.release(release.queue, release.rows)
        self._settlement.flush()
        if self._services.stopping:
            return
        self._receive()
        self._maintenance.run()
        self._receive()
        self._heartbeat.beat_if_due()
        if self._heartbeat.holds_lease:
            self._schedule()
        if monotonic() >= self._history_at and not self._scheduler.write_lock.holder:
            self._store_history()
        if self._plan.drains and self._drained():
            self.stop(0)

    def _tell_time(self) -> None:
        self._scheduler.set_time(monotonic(), self._source.database.now(), process_time())

    def _receive(self) -> None:
        arrivals = []
        for notification in self._wakeups.receive():
            if notification.about == "declarations":
                self._heartbeat.declarations_changed()
            elif notification.about == "freed":
                self._scheduler.place_freed(notification.name)
            elif notification.about == "waiting":
                self._maintenance.waiting_in(notification.name)
            elif notification.about == "tallied":
                self._maintenance.tallied()
            elif notification.about == "cancelling":
                self.slots.make_way(notification.name)
            elif notification.about == "cancelled":
                self._heartbeat.hurry()  # It finds out which messages, if any, are this worker's.
            elif notification.about != "reply":
                arrivals.append((notification.name, notification.priority))
        if arrivals:
            self._scheduler.notified(arrivals)

    def _schedule(self) -> None:
        self._tell_time()
        for command in self._scheduler.tick(self._source.database.rest()):
            try:
                self._carry_out(command)
            except PASSING:
                raise
            except StorageError as error:
                self._errors.queue_refused(command.queue, error)
                self._heartbeat.hurry()  # It tells whether all queues are concerned.
                self._wakeups.wake_in(0)
                return
        self._wakeups.wake_at(self._scheduler.clock.wake_at)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Start():
                self.slots.start(command.slot)
                self._worked = True
                return
            case commands.Resume():
                self.slots.resume(command.slot)
            case commands.Release():
                self._settlement.release(command.queue, command.rows)
                self._wakeups.wake_in(0)
            case commands.Reserve():
                self._settlement.flush()
                self._claims.reserve(command)
            case commands.Peek():
                self._settlement.flush()
                self._claims.peek(command)
            case commands.FindTenants():
                self._claims.find_tenants(command)
            case commands.Claim():
                self._claims.claim(command)
            case commands.ClaimSuccessors():
                self._claims.claim_successors(command)
            case commands.TakePermit():
                self._claims.take_permit(command)
            case commands.AdjustPermits():
                self._claims.adjust_permits(command)
            case commands.SaveCrashes():
                self._claims.save_crashes(command)
        self._tell_time()

    def _store_history(self) -> None:
        self._history_at = monotonic() + history.WRITTEN_EVERY
        with self._errors.confined_to("cannot store what the worker has done"):
            if activities := self.meter.activities:
                for queue in activities.keys() & self._scheduler.batching.keys():
                    activities[queue].in_singles = self._scheduler.batching[queue].singles_left > 0
                self._source.coordinator.store_history(activities)
                activities.clear()
            self._heartbeat.describe()

    def _drained(self) -> bool:
        """Nothing is ready once a fresh look at every queue has brought no work."""
        if self.slots.running:
            return False
        given_up_at = max((each.since for each in self.slots.stragglers.values()), default=-inf)
        awaits_straggler = monotonic() < given_up_at + self._plan.grace
        has_news = self._wakeups.pending or self._maintenance.pending or not self._settlement.done
        if has_news or awaits_straggler or not self._scheduler.idle:
            self._wakeups.wake_in(0.001)
            return False
        if self._worked:
            self._worked = False
            self._heartbeat.hurry()
            self._wakeups.wake_in(0)
            return False
        self._wakeups.wake_in(0.02)
        return self._source.exhausted()

    def _close(self) -> None:
        with ExitStack() as last:
            if self.slots.stragglers:
                last.callback(threading.Thread(target=self._outlast, daemon=True).start)
            else:
                last.callback(self._leave)
            last.callback(self._services.executors.close)
            self._lifespans.close()

    def _outlast(self) -> None:
        """Keep the stragglers' claims until their handlers return, or the process ends."""
        with suppress(StorageError):
            self._store_history()
        while self.slots.stragglers or not (self._settlement.done or self._errors.fatal):
            self._step()
            self._wakeups.wait(LONGEST_SLEEP)
        self._leave()

    def _leave(self) -> None:
        """Sign off, unless something is unsettled: then the lease must lapse, as after a crash."""
        is_settled = not self.slots.running and (self._settlement.done or self._errors.fatal)
        deadline = monotonic() + SHUTDOWN_TIMEOUT
        try:
            while is_settled and self._heartbeat.holds_lease and monotonic() < deadline:
                with suppress(StorageError):
                    self._store_history()
                    self._source.coordinator.leave()
                    break
                sleep(0.02)
        finally:
            self._failure_log.summarize()
            self._heartbeat.stop()
            self._wakeups.close()
            self._source.close()
