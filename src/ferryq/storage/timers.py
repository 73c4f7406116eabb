"""Timers: schedules that are declared in code, and that only the workers with that code follow.

Several apps may have a timer of one name, and so share its queue. A tick's kind names its timer. A
worker runs the ticks of its own timer, and any message that is no timer's. It also runs those that
its own module sent under a schedule that no live worker follows, as they were left behind when the
schedule was changed.
"""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from ferryq.model import bodies
from ferryq.model.schedules import StoredSchedule, Tick
from ferryq.policy.ticks import Recurrence
from ferryq.storage import due_times, schedules, workers
from ferryq.storage.connection import Connection
from ferryq.storage.declarations import Declarations

TICK = "tick"


@dataclass(frozen=True)
class Timer:
    """When a timer ticks, and how its ticks are sent."""

    queue: str
    recurrence: Recurrence
    tz: str
    priority: int
    module: str
    """The module of its handler, which tells it from another app's timer of the same name."""

    @property
    def name(self) -> str:
        """Its name among its queue's schedules."""
        return f"{self.recurrence.text} {self.tz}"

    @property
    def identity(self) -> str:
        """The name under which its next time is stored."""
        return f"{self.queue} {self.name}"

    @cached_property
    def digest(self) -> str:
        """A short form of its identity."""
        return hashlib.sha256(self.identity.encode()).hexdigest()[:12]


def start(connection: Connection, timer: Timer) -> float:
    """Lock a timer's next time and give it. A new timer counts from now."""
    first = timer.recurrence.after(connection.database.now())
    return due_times.hold(connection, due_times.TIMER, timer.identity, first)


def tick(connection: Connection, declarations: Declarations, timer: Timer) -> float:
    """Store a timer's schedule, send its tick if that is due, and give the next time."""
    queue, due_at = timer.queue, start(connection, timer)
    body = bodies.encode({"due": datetime.fromtimestamp(due_at, UTC)})
    message = Tick(body, priority=timer.priority, kind=f"{TICK}:{timer.digest}:{timer.module}")
    own = StoredSchedule(timer.name, timer.recurrence.text, timer.tz, message)
    schedules.store(connection, queue, own)
    for other in schedules.listed(connection, queue):
        if other.name != own.name and _is_own(connection, timer, other.tick.kind or ""):
            schedules.remove(connection, queue, other.name)
    if due_at <= (now := connection.database.now()):
        due_at = timer.recurrence.after(now, due_at)
        due_times.move(connection, due_times.TIMER, timer.identity, due_at)
        # Unlike another schedule, it also waits for the ticks that it has inherited.
        if not unfinished_kinds(connection, timer):
            schedules.send(connection, declarations, queue, [own])
            schedules.save_times(connection, queue, [own])
    return due_at


def unfinished_kinds(connection: Connection, timer: Timer) -> list[str]:
    """Give the kinds of the unfinished messages in a timer's queue that are for it to run."""
    stored = connection.fetch("schedules.unfinished_kinds", queue=timer.queue)
    return [kind for (kind,) in stored if _is_own(connection, timer, kind)]


def _is_own(connection: Connection, timer: Timer, kind: str) -> bool:
    match kind.split(":", 2):
        case [prefix, digest, module] if prefix == TICK and digest != timer.digest:
            return module == timer.module and not _is_followed(connection, digest)
        case _:
            return True


def _is_followed(connection: Connection, digest: str) -> bool:
    return any(digest in worker.get("timers", ()) for worker in workers.live(connection))
