"""Each metric that Prometheus is given, and the figure that it shows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric

from ferryq.app import App
from ferryq.model.stats import STATES
from ferryq.monitoring.present import known_queues, overview_of
from ferryq.monitoring.views import Overview
from ferryq.storage.history import WAIT_EDGES, Activity

Labels = dict[str, str]

BUCKETS_MERGED = 4
"""Each bucket is a series for each priority, so Prometheus gets fewer than workers keep."""

# Each metric's name, the field that it shows, and its help.
OF_PRIORITIES = (
    (
        "oldest_age_seconds",
        "oldest_age",
        "How long the oldest ready or running message has waited.",
    ),
    ("arrivals_per_second", "arrival_rate", "Messages sent, over the last minute."),
    ("handled_per_second", "handling_rate", "Messages handled, over the last minute."),
    ("retries_per_second", "retry_rate", "Messages put off for a retry, over the last minute."),
    ("dead_letters_per_second", "dead_letter_rate", "New dead letters, over the last minute."),
    ("wait_p50_seconds", "wait_p50", "Median time from ready to handled, in the last minute."),
    ("wait_p95_seconds", "wait_p95", "95th percentile of that time."),
    ("wait_p99_seconds", "wait_p99", "99th percentile of that time."),
    ("target_seconds", "target", "The wait that is promised."),
    ("target_attainment_ratio", "attainment", "Share of last minute's attempts that met it."),
    ("retrying", "retrying", "Messages that wait for a retry."),
    ("paused", "paused", "1 if the priority is paused."),
)
COUNTERS_OF_PRIORITIES = (
    ("handled", "handled", "Messages handled."),
    ("handled_late", "late", "Messages handled after their target."),
    ("retries", "retried", "Attempts that failed, and were put off for a retry."),
    ("dead_letters", "dead", "Messages that became dead letters."),
)
COUNTERS_OF_QUEUES = (
    ("commits", "commits", "Batches that committed."),
    ("rollbacks", "rollbacks", "Batches that rolled back."),
)
OF_QUEUES = (
    ("backlog", "backlog", "Messages that are running, or ready and not paused."),
    ("estimated", "estimated", "1 if the queue's counts are estimates."),
    ("queue_workers", "workers", "Live workers that serve the queue."),
    ("messages_per_commit", "messages_per_commit", "Mean batch size in the last minute."),
    ("rollbacks_last_minute", "rollbacks", "Batches that rolled back in the last minute."),
    ("in_singles", "in_singles", "1 if a worker handles one message a transaction after an abort."),
)


def current(app: App) -> list[Metric]:
    """Read the figures of every queue and worker from the database."""
    with app.store.monitor() as monitor:
        names = known_queues(app, monitor)
        now = overview_of(monitor, monitor.stats(names))
        totals = {name: it.activity for name, it in monitor.totals(names).items()}
    return [_staleness(False), *_gauges(now), *_counters(now, totals)]


def stale() -> list[Metric]:
    """Give what is known when the database cannot be read. Old figures would pass for good ones."""
    return [_staleness(True)]


def _staleness(is_stale: bool) -> Metric:
    return _metric("stale", "1 if the figures could not be read in time.", [({}, is_stale)])


def _gauges(now: Overview) -> Iterator[Metric]:
    queues = [({"queue": queue.name}, queue) for queue in now.queues]
    levels = [
        (labels | {"priority": str(view.priority)}, view)
        for labels, queue in queues
        for view in queue.priorities
    ]
    yield _metric(
        "messages",
        "Stored messages.",
        [(at | {"state": s}, getattr(view, s)) for at, view in levels for s in STATES],
    )
    yield _metric(
        "needs_attention",
        "1 if the priority is late or failing, or has messages and no worker.",
        [(at, view.status.needs_attention) for at, view in levels],
    )
    yield _metric(
        "attention_reason",
        "1 for the reason why the priority needs attention.",
        [(at | {"reason": view.reason}, 1) for at, view in levels if view.reason],
    )
    yield _metric(
        "paused_priorities",
        "How many of the queue's priorities are paused, whether or not they have messages.",
        [(at, len(queue.paused_levels)) for at, queue in queues],
    )
    yield from _fields(OF_PRIORITIES, levels)
    yield from _fields(OF_QUEUES, queues)
    yield _metric(
        "commits_last_minute",
        "Batches that committed in the last minute, by why they closed.",
        [(at | {"closed": why}, n) for at, queue in queues for why, n in queue.closed.items()],
    )
    yield _metric("workers", "Live worker processes.", [({}, len(now.workers))])
    slots, busy = Counter[str](), Counter[str]()
    for pool in (pool for worker in now.workers for pool in worker.pools):
        slots[pool.name] += pool.size
        busy[pool.name] += pool.busy
    for name, help, counts in (("", "All slots.", slots), ("_busy", "Slots in use.", busy)):
        yield _metric(f"pool_slots{name}", help, [({"pool": p}, n) for p, n in counts.items()])


def _counters(now: Overview, totals: Mapping[str, Activity]) -> Iterator[Metric]:
    queues = [({"queue": queue.name}, totals[queue.name]) for queue in now.queues]
    # A series that starts at zero lets `increase` see its very first failure.
    levels = [
        ({"queue": queue.name, "priority": str(level)}, totals[queue.name].of(level))
        for queue in now.queues
        for level in {*totals[queue.name].priorities, *(it.priority for it in queue.priorities)}
    ]
    yield from _fields(COUNTERS_OF_QUEUES, queues, "counter")
    yield from _fields(COUNTERS_OF_PRIORITIES, levels, "counter")
    waits = HistogramMetricFamily(
        "ferryq_wait_seconds", "Time from ready to handled.", labels=["queue", "priority"]
    )
    for labels, done in levels:
        waits.add_metric([*labels.values()], _buckets(done.waits), done.waited)
    yield waits


def _buckets(waits: Mapping[int, int]) -> list[tuple[str, float]]:
    up_to = list(accumulate(waits.get(bucket, 0) for bucket in range(len(WAIT_EDGES))))
    kept = range(0, len(WAIT_EDGES), BUCKETS_MERGED)
    return [*((f"{WAIT_EDGES[at]:.4g}", up_to[at]) for at in kept), ("+Inf", up_to[-1])]


def _fields(
    metrics: Iterable[tuple[str, str, str]],
    views: Sequence[tuple[Labels, object]],
    type: str = "gauge",
) -> Iterator[Metric]:
    for name, field, help in metrics:
        yield _metric(name, help, [(labels, getattr(view, field)) for labels, view in views], type)


def _metric(
    name: str, help: str, samples: Iterable[tuple[Labels, float | None]], type: str = "gauge"
) -> Metric:
    metric, suffix = Metric(f"ferryq_{name}", help, type), "_total" if type == "counter" else ""
    for labels, value in samples:
        if value is not None:
            metric.add_sample(metric.name + suffix, labels, float(value))
    return metric
