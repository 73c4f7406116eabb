"""Figures and verdicts in words, the same in the terminal and in the browser."""

from ferryq.model.priority import NAMED, describe
from ferryq.monitoring.views import Overview, PriorityView, QueueView, Status
from ferryq.policy.batching import Closed

NOTHING = "\N{EN DASH}"
CLOSED: dict[str, str] = {
    Closed.FULL: "full",
    Closed.SINGLE: "in a stretch of singles",
    Closed.TIME: "out of time",
    Closed.PLAIN_NEXT: "plain message next",
    Closed.NOTHING_READY: "nothing more ready",
    Closed.URGENT: "urgent message waiting",
    Closed.WRITER: "another writer waiting",
    Closed.STOPPING: "worker stopping",
}
_NAMES = {level: name for name, level in NAMED.items()}
_UNITS = (("d", 172800, 86400), ("h", 7200, 3600), ("min", 120, 60), ("s", 0.9995, 1))


def priority(level: int) -> str:
    return _NAMES.get(level, str(level))


def count(number: int, estimated: bool = False) -> str:
    return f"~{float(f'{number:.3g}'):,.0f}" if estimated and number >= 1000 else f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rate(value: float | None) -> str:
    if not value:
        return NOTHING
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    for unit, least, size in _UNITS:
        if seconds >= least:
            return f"{rate(seconds / size)} {unit}"
    return f"{seconds * 1000:.0f} ms"


def share(value: float | None) -> str:
    """Rounded down, so that 100% means all."""
    return NOTHING if value is None else f"{int(value * 1000 + 1e-9) / 10:g}%"


def some(names: list[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(names[:most]) + rest


def closings(queue: QueueView) -> list[tuple[str, float]]:
    return [(CLOSED.get(why, why), times / queue.commits) for why, times in queue.closed.items()]


def worst_first(queues: list[QueueView]) -> list[QueueView]:
    """Queues keep their places unless they need attention or have nothing to show."""
    return sorted(queues, key=lambda q: (not q.status.needs_attention, q.status is Status.IDLE))


def explanations(overview: Overview) -> list[str]:
    """Say why each priority that needs attention does, the worst first."""
    return [
        f"{_titled(queue, view)}: {view.explanation}"
        for status in Status
        for queue, view in _having(overview, status)
        if view.explanation
    ]


def verdict(overview: Overview) -> tuple[Status, str]:
    """The one sentence that an operator needs."""
    if unserved := [it.name for it, _ in _having(overview, Status.NO_WORKER) if not it.workers]:
        return Status.NO_WORKER, f"No worker is running for {some(list(dict.fromkeys(unserved)))}"
    for status, problem in (
        (Status.NO_WORKER, "No running worker takes:"),
        (Status.FAILING, "Failing:"),
        (Status.STUCK, "Stuck:"),
        (Status.LATE, "Missing the target:"),
    ):
        if found := _having(overview, status):
            return status, f"{problem} {some([_titled(*each) for each in found])}"
    if paused := [
        queue.name if queue.paused else f"{queue.name} ({describe(frozenset(queue.paused_levels))})"
        for queue in overview.queues
        if queue.paused_levels
    ]:
        return Status.PAUSED, f"Paused: {some(paused)}"
    if _having(overview, Status.ON_TARGET):
        return Status.ON_TARGET, "Every target is being met"
    if any(queue.workers for queue, _ in _having(overview, Status.NO_TARGET)):
        return Status.NO_TARGET, "Workers are running, on priorities that have no target"
    return Status.IDLE, "Nothing is waiting"


def _having(overview: Overview, status: Status) -> list[tuple[QueueView, PriorityView]]:
    return [(it, view) for it in overview.queues for view in it.priorities if view.status is status]


def _titled(queue: QueueView, view: PriorityView) -> str:
    return f"{queue.name} ({priority(view.priority)})"
