"""What each queue holds now, how the last minute went, and whether promises are being kept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from ferryq.app import App
from ferryq.errors import ConfigError
from ferryq.model import limits, priority, stats
from ferryq.monitoring.diagnosis import Diagnosis
from ferryq.monitoring.views import Overview, PriorityView, QueueView, Status, WorkerView
from ferryq.monitoring.waits import judged_by, percentile
from ferryq.policy.targets import target_for
from ferryq.storage import history
from ferryq.storage.declarations import Declared
from ferryq.storage.history import Activity, Record
from ferryq.storage.monitor import Monitor

WINDOW = 60.0


def overview(app: App, queues: Iterable[str] | None = None) -> Overview:
    """Describe these queues, or all, and the live workers."""
    with app.store.monitor() as monitor:
        names = [queues] if isinstance(queues, str) else queues
        held = monitor.stats(
            known_queues(app, monitor) if names is None else list(names),
            blocked_keys=names is not None,
        )
        return overview_of(monitor, held)


def overview_of(monitor: Monitor, held: Mapping[str, stats.Stats]) -> Overview:
    """Describe queues whose messages have just been counted."""
    now, workers = monitor.now(), _live_workers(monitor)
    records, totals = monitor.all_records(now - WINDOW), monitor.totals(list(held))
    arrived: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for name, level, _, messages in monitor.arrivals(now - WINDOW, WINDOW):
        arrived[name][level] = arrived[name].get(level, 0) + messages
    serving: defaultdict[str, list[WorkerView]] = defaultdict(list)
    for worker in workers:
        for name in worker.queues:
            serving[name].append(worker)
    overdue = monitor.overdue_schedules([name for name in held if not serving[name]])

    def of_queue(name: str, holds: stats.Stats) -> QueueView:
        declared, recent = monitor.declarations[name], records.get(name, [])
        done = Activity.total(activity for _, activity in recent)
        sent = _with_handled(arrived[name], done, history.reported_until(recent, now) - WINDOW)
        has_retried = any(each.retried for each in totals[name].activity.priorities.values())
        retrying = monitor.retrying(name) if holds.delayed and has_retried else {}
        trends, schedule = totals[name].trends, overdue.get(name)
        diagnosis = Diagnosis(monitor, name, now, serving[name], records, done, trends, schedule)
        seen = {*holds.by_priority, *done.priorities, *([schedule.priority] if schedule else [])}
        priorities = [
            _priority_view(level, holds, done, sent, retrying, declared.targets)
            for level in _levels(seen, declared.targets)
        ]
        for view in priorities:
            diagnosis.judge(view)
        return _queue_view(name, holds, priorities, done, recent, len(serving[name]), declared)

    return Overview(now, [of_queue(name, holds) for name, holds in held.items()], workers)


def backlog(app: App, queues: Sequence[str] = ()) -> dict[str, object]:
    """Give the backlog of these queues, or all. A queue that was never sent to has none.

    One with a schedule that is due has at least 1, as only a worker can send the tick.
    """
    names = [limits.checked_name(name, "a queue's name", ConfigError) for name in queues]
    with app.store.monitor() as monitor:
        held = monitor.stats(names or known_queues(app, monitor))
        backlogs = {name: holds.backlog for name, holds in held.items()}
        empty = [name for name, backlog in backlogs.items() if not backlog]
        for name, schedule in monitor.overdue_schedules(empty).items():
            backlogs[name] = int(schedule.priority not in held[name].paused)
    return {
        "backlog": sum(backlogs.values()),
        "queues": backlogs,
        "estimated": any(holds.estimated for holds in held.values()),
    }


def queue_names(app: App) -> list[str]:
    """Name every queue that is declared, holds a message, was lately worked on, or has a worker."""
    with app.store.monitor() as monitor:
        return known_queues(app, monitor)


def known_queues(app: App, monitor: Monitor) -> list[str]:
    """Give what `queue_names` does, on a monitor that is already open."""
    served = [name for worker in _live_workers(monitor) for name in worker.queues]
    return sorted({*monitor.queue_names(), *served, *app.queues, *app.runtime.config.queues})


def _live_workers(monitor: Monitor) -> list[WorkerView]:
    """Give the live workers, by host and process."""
    found = msgspec.convert(monitor.workers(), list[WorkerView])
    return sorted(found, key=lambda worker: (worker.host, worker.pid))


def _with_handled(stored: dict[int, float], done: Activity, since: float) -> dict[int, float]:
    """A message that arrived lately is either still stored, or in a worker's record."""
    sent = dict(stored)
    for level, activity in done.priorities.items():
        handled = sum(count for second, count in activity.sent.items() if second + 0.5 >= since)
        sent[level] = sent.get(level, 0) + handled
    return sent


def _levels(seen: set[int], targets: Mapping[str, float]) -> list[int]:
    """A promise is shown even while nothing tests it."""
    promised = {priority.level(name) for name in targets if not seen & priority.levels(name)}
    return sorted(seen | promised, reverse=True)


def _priority_view(
    level: int,
    holds: stats.Stats,
    done: Activity,
    sent: dict[int, float],
    retrying: dict[int, int],
    targets: Mapping[str, float],
) -> PriorityView:
    target = target_for(targets, level)
    activity = judged_by(done.of(level), target)
    attempts = activity.handled + activity.failed
    return PriorityView(
        priority=level,
        **vars(holds.by_priority[level]),
        arrival_rate=sent.get(level, 0) / WINDOW,
        handling_rate=activity.handled / WINDOW,
        retry_rate=activity.retried / WINDOW,
        dead_letter_rate=activity.dead / WINDOW,
        wait_p50=percentile(activity, 0.5, target),
        wait_p95=percentile(activity, 0.95, target),
        wait_p99=percentile(activity, 0.99, target),
        target=target,
        attainment=activity.on_time / attempts if target and attempts else None,
        paused=level in holds.paused,
        retrying=retrying.get(level, 0),
    )


def _queue_view(
    name: str,
    holds: stats.Stats,
    priorities: list[PriorityView],
    done: Activity,
    recent: list[Record],
    workers: int,
    declared: Declared,
) -> QueueView:
    statuses = {view.status for view in priorities}
    statuses.add(Status.PAUSED if holds.paused else Status.IDLE)
    # Each worker's latest record, since each has a stretch of its own.
    latest = [each for at, each in recent if at > recent[-1][0] - history.WRITTEN_EVERY]
    return QueueView(
        name=name,
        status=next(status for status in Status if status in statuses),
        paused=holds.paused == priority.ALL,
        paused_levels=sorted(holds.paused),
        is_topic=declared.is_topic,
        ready=holds.ready,
        delayed=holds.delayed,
        running=holds.running,
        dead=holds.dead,
        backlog=holds.backlog,
        estimated=holds.estimated,
        workers=workers,
        priorities=priorities,
        commits=done.commits,
        messages_per_commit=done.committed / done.commits if done.commits else None,
        closed=dict(sorted(done.closed.items(), key=lambda item: -item[1])),
        rollbacks=done.rollbacks,
        in_singles=workers > 0 and any(activity.in_singles for activity in latest),
        blocked_keys=holds.blocked_keys,
    )
