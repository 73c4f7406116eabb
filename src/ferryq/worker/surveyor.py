"""Keeping a feed's picture of what is ready fresh, without spending long on it."""

from collections import deque
from time import monotonic

from ferryq.policy.lanes import Lanes
from ferryq.worker.desk import Desk
from ferryq.worker.plans import QueuePlan

CHEAP = 0.002
SPACING = 20  # times its cost, for a survey that has dead or foreign rows to pass


class Surveyor:
    def __init__(self, desk: Desk, queue: QueuePlan, lanes: Lanes) -> None:
        self._desk, self._queue, self._lanes = desk, queue, lanes
        self.unsure = False
        """Whether storage may hold more than the lanes know of."""
        self._surveyed_at = 0.0
        # One slow survey may be a busy machine; it takes two to space them out.
        self._costs = deque([0.0], maxlen=2)

    def heard_of(self, priority: int, *, was_idle: bool) -> None:
        """An idle feed takes a ring at its word, and surveys once the message is under way."""
        trusted = was_idle and self._lanes.strict and min(self._costs) <= CHEAP
        self._lanes.arrived(priority, from_start=trusted)
        if trusted:
            self._surveyed_at = monotonic()
        else:
            self.unsure = True

    def due_in(self, interval: float) -> float:
        if (cost := min(self._costs)) > CHEAP:
            interval = max(interval, SPACING * cost)
        return self._surveyed_at + interval - monotonic()

    def survey(self, allowed: frozenset[int], wanted: int = 1) -> None:
        source, queue, lanes, started = self._desk.source, self._queue, self._lanes, monotonic()
        heads = source.survey(queue.name, queue.kinds, lanes.survey_depth(wanted))
        self._surveyed_at, self.unsure = monotonic(), False
        self._costs.append(self._surveyed_at - started)
        lanes.surveyed(head for head in heads if head.priority in allowed)
        if not (queue.aging or queue.targets):
            return
        now = source.database.now()
        for priority, level in lanes.levels.items():
            if level.tenanted and (since := source.oldest(queue.name, priority)):
                level.ready_at = [since] * len(level.ready_at)
            self._desk.meter.waited(queue.name, priority, now - level.ready_at[0], now)
