"""Adding up what a worker does, a batch at a time."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from ferryq.policy.priority import band
from ferryq.policy.targets import Alarm, target_for
from ferryq.storage.history import WAIT_EDGES, Activity
from ferryq.storage.rows import Row, Setback, message_count
from ferryq.worker.plans import QueuePlan

log = logging.getLogger("ferryq")


@dataclass
class Report:
    handled: int = 0
    failed: int = 0
    """Attempts used."""
    dead: int = 0
    commits: int = 0
    """Transactions that transacted handlers committed."""

    def __str__(self) -> str:
        dead = f", {self.dead} dead" if self.dead else ""
        commits = f"{self.commits} commit{'' if self.commits == 1 else 's'}"
        return f"{self.handled} handled, {self.failed} failed{dead}, {commits}"


class Meter:
    def __init__(self, queues: Mapping[str, QueuePlan]) -> None:
        self.report = Report()
        self.activities: defaultdict[str, Activity] = defaultdict(Activity)
        """Since they were last stored."""
        self._queues = queues
        self._alarms: defaultdict[tuple[str, str], Alarm] = defaultdict(Alarm)

    def committed(self, queue: str, rows: list[Row], closed: str, now: float) -> None:
        activity = self.activities[queue]
        self.report.commits += 1
        activity.commits += 1
        activity.committed += self.handled(queue, rows, now)
        activity.closed[closed] = activity.closed.get(closed, 0) + 1

    def handled(self, queue: str, rows: list[Row], now: float) -> int:
        if any(map(attrgetter("parts"), rows)):
            rows = [row for row in rows for _ in range(row.parts or 1)]
        self.report.handled += len(rows)
        for priority, group in groupby(rows, attrgetter("priority")):
            same = list(group)
            waits = sorted([now - row.ready_at for row in same])
            activity = self.activities[queue].of(priority)
            activity.count_sent([row.sent_at for row in same])
            activity.handled += len(waits)
            _add_to_histogram(activity.waits, waits)
            if target := target_for(self._queues[queue].targets, priority):
                on_time = bisect_left(waits, target)
                activity.on_time += on_time
                activity.late += len(waits) - on_time
                self.waited(queue, priority, waits[-1], now)
        return len(rows)

    def set_back(self, queue: str, setbacks: list[Setback]) -> None:
        for setback in setbacks:
            count, activity = (
                message_count([setback.row]),
                self.activities[queue].of(setback.row.priority),
            )
            self.report.failed += count * setback.charged
            if setback.delay is None:
                self.report.dead += count
                activity.dead += count
            else:
                activity.retried += count

    def waited(self, queue: str, priority: int, seconds: float, now: float) -> None:
        targets = self._queues[queue].targets
        target = target_for(targets, priority)
        name = str(priority) if str(priority) in targets else band(priority)
        if target and seconds > target and self._alarms[queue, name].missed(now):
            log.warning(
                "%s: priority %s is missing its target of %g s, with a wait of %.3g s",
                queue,
                name,
                target,
                seconds,
            )


def _add_to_histogram(histogram: dict[int, int], waits: list[float]) -> None:
    """The waits are sorted and close together, so this takes a step a bucket, not a message."""
    counted = 0
    while counted < len(waits):
        bucket = bisect_left(WAIT_EDGES, waits[counted], hi=len(WAIT_EDGES) - 1)
        last = bucket == len(WAIT_EDGES) - 1
        end = len(waits) if last else bisect_left(waits, WAIT_EDGES[bucket], lo=counted + 1)
        histogram[bucket] = histogram.get(bucket, 0) + end - counted
        counted = end
