"""Each priority's status and, if it needs attention, the reason."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ferryq.model.stats import BlockedKey
from ferryq.monitoring import wording
from ferryq.monitoring.views import PoolView, PriorityView, Reason, Status, WorkerView
from ferryq.monitoring.waits import judged_by, longest
from ferryq.storage.history import REPORTED_WITHIN, WRITTEN_EVERY, Activity, Record
from ferryq.storage.monitor import Monitor
from ferryq.storage.schedules import Overdue
from ferryq.storage.totals import Trend

ENOUGH_ON_TIME = 0.95
TOO_MANY_DEAD = 0.1
"""Without a target to miss, a priority fails once several messages die, and over this share."""
STUCK_AFTER = 600.0
"""Without a target to miss, a handler is stuck once it has run for this long."""
NEAR_THE_LIMIT = 0.8

Finding = tuple[Reason, str]


@dataclass
class Diagnosis:
    """Judges one queue's priorities. It looks at stored messages only when figures cannot tell."""

    monitor: Monitor
    queue: str
    now: float
    workers: list[WorkerView]
    """The live workers that serve the queue."""
    records: Mapping[str, list[Record]]
    """What was done with every queue in the last minute."""
    done: Activity
    """The sum of this queue's records."""
    trends: Mapping[int, Trend]
    schedule: Overdue | None
    """A schedule that cannot tick, as the queue has no worker."""

    def judge(self, view: PriorityView) -> None:
        """Give a view its status, reason and explanation."""
        view.status = self._status(view)
        if view.status.needs_attention:
            view.reason, view.explanation = self._why(view)

    def _status(self, view: PriorityView) -> Status:
        if view.paused:
            return Status.PAUSED
        if self._no_worker(view):
            return Status.NO_WORKER
        if self._is_failing(view):
            return Status.FAILING
        if not (view.ready or view.running or view.handling_rate):
            return Status.IDLE
        if view.target is None:
            if self._kinds_without_worker(view):
                return Status.NO_WORKER
            return Status.STUCK if self._stuck_without_target(view) else Status.NO_TARGET
        # A priority that is starved or stuck has no handled messages to be late; its oldest tells.
        missed = view.attainment is not None and view.attainment < ENOUGH_ON_TIME
        return Status.LATE if _is_overdue(view) or missed else Status.ON_TARGET

    def _is_failing(self, view: PriorityView) -> bool:
        """A quiet spell ends no failure. Successes do, or the removal of what has failed."""
        done, trend = self.done.of(view.priority), self.trends.get(view.priority, Trend())
        still_matters = done.failed or view.dead or view.ready or view.running
        dead, ended = min(done.dead, view.dead), done.dead + done.handled
        if view.target is None and dead > max(1, TOO_MANY_DEAD * ended):
            return True
        return view.retrying > done.handled or bool(still_matters and trend.failed > trend.handled)

    def _why(self, view: PriorityView) -> Finding:
        return (
            self._no_worker(view)
            or self._no_worker_for_kind(view)
            or self._outside_hours(view)
            or self._stuck_handler(view)
            or self._stuck_without_target(view)
            or self._blocked_key(view)
            or self._failing(view)
            or self._at_rate()
            or self._at_limit(view)
            or self._backlog(view)
        )

    # The reasons, each of which gives None unless it applies

    def _no_worker(self, view: PriorityView) -> Finding | None:
        if self.schedule and self.schedule.priority == view.priority and not view.ready:
            late = wording.duration(self.now - self.schedule.due_at)
            overdue = f"its schedule {self.schedule.name!r} is {late} overdue"
            return Reason.NO_WORKER, f"No worker is running for this queue, and {overdue}."
        if not (view.ready or view.running) or self._pools(view):
            return None
        if self.workers:
            return Reason.NO_WORKER, "No running pool takes this priority."
        return Reason.NO_WORKER, "No worker is running for this queue."

    def _no_worker_for_kind(self, view: PriorityView) -> Finding | None:
        if not (kinds := self._kinds_without_worker(view)):
            return None
        names = wording.some([repr(kind) if kind else "none" for kind in kinds])
        return Reason.NO_WORKER_FOR_KIND, f"No running worker has a handler for the kind {names}."

    def _outside_hours(self, view: PriorityView) -> Finding | None:
        pools = self._pools(view)
        if not view.ready or any(pool.is_open(self.now) for pool in pools):
            return None
        return Reason.OUTSIDE_HOURS, f"Its pool works only {pools[0].hours}."

    def _stuck_handler(self, view: PriorityView) -> Finding | None:
        if not (view.target and _is_overdue(view)):
            return None
        too_long = max(view.target, REPORTED_WITHIN)
        if (held := self._held_for(view.priority, self.done)) > too_long:
            return _running_for(held)
        if not self.done.of(view.priority).handled and self._slots_are_stuck(view, too_long):
            return Reason.STUCK, "Every slot is taken by a handler that is not finishing."
        return None

    def _stuck_without_target(self, view: PriorityView) -> Finding | None:
        if view.target or not view.running or (view.oldest_age or 0) <= STUCK_AFTER:
            return None
        # After a pause, old messages are running before the workers have reported any.
        if not any(pool.busy for pool in self._pools(view)):
            return None
        # A slow handler may have finished nothing in the last minute.
        records = self.monitor.records(self.queue, self.now - STUCK_AFTER)
        held = self._held_for(view.priority, Activity.total(done for _, done in records))
        return _running_for(held) if held > STUCK_AFTER else None

    def _blocked_key(self, view: PriorityView) -> Finding | None:
        if not (view.target and view.ready and _is_overdue(view)):
            return None
        front = self.monitor.first_in_line(self.queue, view.priority)
        free_since = min(front.values(), default=self.now)
        if self.now - free_since > view.target or not self._blocked_keys:
            return None
        key, waiting, why = self._blocked_keys[0]
        line = wording.counted(waiting, "message")
        return Reason.BLOCKED_KEY, f"The order key {key!r} holds up {line}: {why}."

    def _failing(self, view: PriorityView) -> Finding | None:
        done = judged_by(self.done.of(view.priority), view.target)
        attempts = done.handled + done.failed
        mostly_failures = done.failed > done.late and not _is_overdue(view)
        if view.status is not Status.FAILING and not mostly_failures:
            return None
        if done.failed:
            sentence = f"{done.failed:,} of {attempts:,} attempts failed in the last minute"
        elif view.retrying:
            sentence = f"Waiting to retry: {wording.counted(view.retrying, 'message')}"
        else:
            sentence = "Most of its latest attempts failed"
        dead = f"; it has {wording.counted(view.dead, 'dead letter')}" if view.dead else ""
        return Reason.FAILING, f"{sentence}{dead}."

    def _at_rate(self) -> Finding | None:
        rates = [worker.rates[self.queue] for worker in self.workers if self.queue in worker.rates]
        if not rates:
            return None
        is_spent = (self.monitor.next_permit(self.queue) or 0) > self.now
        if not is_spent and self._attempt_rate() < NEAR_THE_LIMIT * max(rates):
            return None
        return Reason.THROTTLED, f"It is held to its rate of {wording.rate(max(rates))} a second."

    def _at_limit(self, view: PriorityView) -> Finding | None:
        if not (view.ready and (reached := self.monitor.limits_reached([self.queue], 1))):
            return None
        _, limit = reached[0]
        who = "The queue" if limit.tenant is None else f"The tenant {limit.tenant!r}"
        return Reason.THROTTLED, f"{who} is at its {limit.setting}."

    def _backlog(self, view: PriorityView) -> Finding:
        if not _is_overdue(view):
            return Reason.BACKLOG, "Messages waited too long in the last minute, but none does now."
        if not view.ready:
            return Reason.BACKLOG, "A message that is past the target is still running."
        waiting = wording.counted(view.ready, "message")
        return Reason.BACKLOG, f"Workers are not keeping up, with {waiting} waiting."

    # What the reasons rest on

    def _pools(self, view: PriorityView) -> list[PoolView]:
        pools = (pool for worker in self.workers for pool in worker.pools)
        return [pool for pool in pools if pool.serves(self.queue, view.priority)]

    def _kinds_without_worker(self, view: PriorityView) -> list[str | None]:
        """Messages that nobody takes gather at the front, so only that is read."""
        handled = [
            worker.kinds.get(self.queue)
            for worker in self.workers
            if any(pool.serves(self.queue, view.priority) for pool in worker.pools)
        ]
        if not view.ready or None in handled:
            return []
        known = {kind for kinds in handled for kind in kinds or ()}
        front = self.monitor.first_in_line(self.queue, view.priority)
        return [kind for kind in front if kind not in known]

    def _held_for(self, level: int, lately: Activity) -> float:
        """Estimate for how long a priority's oldest running message has been with its handler.

        A claim stores no time. The message will have waited about as long as others lately did.
        """
        age = self.now - self._oldest_running.get(level, self.now)
        return min(age - longest(lately.of(level)), self._served_for)

    def _slots_are_stuck(self, view: PriorityView, too_long: float) -> bool:
        pools = self._pools(view)
        if any(pool.busy < pool.size for pool in pools):
            return False
        if self._oldest_running:
            return all(
                self._held_for(level, self.done) > too_long for level in self._oldest_running
            )
        is_silent = not any(self.records.get(queue) for pool in pools for queue in pool.queues)
        return is_silent and self._served_for > too_long

    def _attempt_rate(self) -> float:
        if not (records := self.records.get(self.queue)):
            return 0.0
        attempts = sum(done.handled + done.failed for done in self.done.priorities.values())
        return attempts / (records[-1][0] - records[0][0] + WRITTEN_EVERY)

    @property
    def _served_for(self) -> float:
        return self.now - min((worker.started_at for worker in self.workers), default=self.now)

    @cached_property
    def _oldest_running(self) -> dict[int, float]:
        return self.monitor.oldest_running(self.queue)

    @cached_property
    def _blocked_keys(self) -> list[BlockedKey]:
        return self.monitor.blocked_keys(self.queue)


def _running_for(seconds: float) -> Finding:
    return Reason.STUCK, f"A handler has been running for about {wording.duration(seconds)}."


def _is_overdue(view: PriorityView) -> bool:
    return view.target is not None and (view.oldest_age or 0) > view.target
