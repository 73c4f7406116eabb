"""What each queue holds now, how the last minute went, and whether promises are being kept."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import Struct

from ferryq import stats
from ferryq.app import App
from ferryq.brokers import outbox
from ferryq.brokers.declared import OUTBOX
from ferryq.insight.waits import percentile
from ferryq.insight.workers import WorkerView, live_workers
from ferryq.policy import priority
from ferryq.policy.targets import target_for
from ferryq.storage import counting, history, sampling
from ferryq.storage.history import Activity, Record

WINDOW = 60.0
ENOUGH_ON_TIME = 0.95


class Status(StrEnum):
    """From the worst to the best."""

    NO_WORKER = "no worker"
    FAILING = "failing"
    LATE = "late"
    PAUSED = "paused"
    ON_TARGET = "on target"
    NO_TARGET = "no target"
    IDLE = "idle"

    @property
    def needs_attention(self) -> bool:
        return self in (Status.NO_WORKER, Status.FAILING, Status.LATE)


class PriorityView(Struct):
    """Times are in seconds. Rates are a second, and like waits they cover the last minute."""

    priority: int
    ready: int
    delayed: int
    running: int
    dead: int
    oldest_age: float | None
    arrival_rate: float
    handling_rate: float
    retry_rate: float
    dead_letter_rate: float
    wait_p50: float | None
    wait_p95: float | None
    wait_p99: float | None
    target: float | None
    attainment: float | None
    """The share of handled messages that met the target."""
    paused: bool
    status: Status = Status.IDLE


class QueueView(Struct):
    name: str
    status: Status
    """The worst among its priorities."""
    paused: bool
    """Whether all of it is."""
    ready: int
    delayed: int
    running: int
    dead: int
    backlog: int
    estimated: bool
    workers: int
    priorities: list[PriorityView]
    commits: int
    messages_per_commit: float | None
    closed: dict[str, int]
    """How many batches committed for each reason."""
    rollbacks: int
    in_singles: bool
    blocked_keys: list[counting.BlockedKey]


class Overview(Struct):
    at: float
    queues: list[QueueView]
    workers: list[WorkerView]


def overview(app: App, queues: Iterable[str] | None = None) -> Overview:
    """These queues, or all, and the live workers."""
    store = app.store
    with store.reading() as link, sampling.by_index(link):
        workers = live_workers(link)
        names = [queues] if isinstance(queues, str) else queues
        held = stats.read(store, link, queue_names(app) if names is None else list(names))
        now, declarations = link.database.now(), store.catalog.current(link)
        records = history.read_all(link, now - WINDOW)
        arrived: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for name, level, _, messages in sampling.arrivals(link, now - WINDOW, WINDOW):
            arrived[name][level] = arrived[name].get(level, 0) + messages
    serving = Counter(name for worker in workers for name in worker.queues)
    pools = [pool for worker in workers for pool in worker.pools]
    views = []
    for name, holds in held.items():
        declared, recent = declarations[name], records.get(name, [])
        done = Activity.total(activity for _, activity in recent)
        sent = _with_handled(arrived[name], done, _window_start(recent, now))
        levels = _levels({*holds.by_priority, *done.priorities}, declared.targets)
        priorities = [_priority_view(at, holds, done, sent, declared.targets) for at in levels]
        for view in priorities:
            has_worker = any(pool.serves(name, view.priority) for pool in pools)
            view.status = _status(view, has_worker=has_worker)
        views.append(_queue_view(name, holds, priorities, done, recent, serving[name]))
    return Overview(now, views, workers)


def queue_names(app: App) -> list[str]:
    """Every queue that is declared, holds a message, was lately worked on, or has a worker."""
    with app.store.reading() as link:
        served = [name for worker in live_workers(link) for name in worker.queues]
        names = {*counting.queue_names(link), *served, *app.queues, *app.config.queues}
        # What waits to be relayed to a broker is counted under the queue that it is for.
        names.update(name for _, name in outbox.lines(link))
    return sorted(names - {OUTBOX})


def _window_start(recent: list[Record], now: float) -> float:
    """Workers have yet to report their last seconds. Reaching back as far makes up for those."""
    unreported = now - recent[-1][0] if recent else 0
    return now - WINDOW - (unreported if unreported < 1.5 * history.WRITTEN_EVERY else 0)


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
    targets: Mapping[str, float],
) -> PriorityView:
    activity, target = done.of(level), target_for(targets, level)
    judged = activity.on_time + activity.late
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
        attainment=activity.on_time / judged if judged else None,
        paused=level in holds.paused,
    )


def _status(view: PriorityView, *, has_worker: bool) -> Status:
    if view.paused:
        return Status.PAUSED
    if (view.ready or view.running) and not has_worker:
        return Status.NO_WORKER
    # Between attempts nothing is ready, which would otherwise pass for idle.
    if (view.retry_rate or view.dead_letter_rate) and not view.handling_rate:
        return Status.FAILING
    if not (view.ready or view.running or view.handling_rate):
        return Status.IDLE
    if view.target is None:
        return Status.NO_TARGET
    # A priority that is starved or stuck has no handled messages to be late; its oldest tells.
    overdue = (view.oldest_age or 0) > view.target
    missed = view.attainment is not None and view.attainment < ENOUGH_ON_TIME
    return Status.LATE if overdue or missed else Status.ON_TARGET


def _queue_view(
    name: str,
    holds: stats.Stats,
    priorities: list[PriorityView],
    done: Activity,
    recent: list[Record],
    workers: int,
) -> QueueView:
    paused = holds.paused == priority.ALL
    statuses = {view.status for view in priorities} | {Status.PAUSED if paused else Status.IDLE}
    # Each worker's latest record, since each has a stretch of its own.
    latest = [each for at, each in recent if at > recent[-1][0] - history.WRITTEN_EVERY]
    return QueueView(
        name=name,
        status=next(status for status in Status if status in statuses),
        paused=paused,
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
