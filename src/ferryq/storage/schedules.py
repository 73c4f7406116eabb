"""Storing a queue's schedules, and sending their ticks as they fall due."""

import logging
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ferryq.errors import ConfigError
from ferryq.model.schedules import StoredSchedule, Tick
from ferryq.policy.ticks import recurrence
from ferryq.storage import routing, sending
from ferryq.storage.connection import Connection
from ferryq.storage.declarations import Declarations
from ferryq.storage.notifications import Notification

STEP = 500
RETRY_UNREADABLE_AFTER = 60.0

log = logging.getLogger("ferryq")

_decode_tick = msgspec.msgpack.Decoder(Tick).decode
_stored_recurrence = lru_cache(maxsize=256)(recurrence)


class Overdue(NamedTuple):
    """A schedule whose tick no worker has sent yet."""

    name: str
    priority: int
    due_at: float


def store(connection: Connection, queue: str, schedule: StoredSchedule) -> None:
    """Add or replace a schedule. One whose times are as before keeps its next tick."""
    fields = msgspec.structs.asdict(schedule) | {"tick": msgspec.msgpack.encode(schedule.tick)}
    connection.write("schedules.store", queue=queue, **fields)
    if schedule.due_at is not None:
        connection.notifications.add(Notification("waiting", queue))


def remove(connection: Connection, queue: str, name: str) -> bool:
    """Delete a schedule, and tell whether there was one."""
    return bool(connection.fetch("schedules.remove", queue=queue, name=name))


def listed(connection: Connection, queue: str) -> list[StoredSchedule]:
    """Give a queue's schedules, by name."""
    return _decoded(connection.fetch("schedules.listed", queue=queue))


def most_overdue(connection: Connection, queues: list[str]) -> dict[str, Overdue]:
    """Give the schedule that has been due for longest, in each of the queues that has one."""
    now = connection.database.now()
    rows = connection.fetch("schedules.most_overdue", queues=queues, now=now) if queues else []
    return {
        queue: Overdue(name, _decode_tick(tick).priority or 0, due_at)
        for queue, name, tick, due_at in rows
    }


def send_due(connection: Connection, declarations: Declarations, queue: str) -> bool:
    """Send some of the ticks that are due, and tell whether more remain.

    One tick stands for all that were missed, and for all that fall due until it ends.
    """
    now = connection.database.now()
    due = _decoded(connection.fetch("schedules.due", queue=queue, now=now, step=STEP))
    readable = [each for each in due if _advance(queue, each, now)]
    last_ids = [each.last_id for each in readable if each.last_id]
    rows = connection.fetch("schedules.unfinished", queue=queue, ids=last_ids) if last_ids else []
    unfinished = {id for (id,) in rows}
    send(connection, declarations, queue, [it for it in readable if it.last_id not in unfinished])
    save_times(connection, queue, due)
    return len(due) == STEP


def send(
    connection: Connection, declarations: Declarations, queue: str, schedules: list[StoredSchedule]
) -> None:
    """Send a tick of each schedule, and note it there. Even with a broker, ticks are rows."""
    for schedule, id in zip(schedules, routing.new_ids(), strict=False):
        schedule.last_at, schedule.last_id = connection.database.now(), id
    if drafts := [each.tick.draft(each.last_id) for each in schedules]:
        sending.store_drafts(connection, declarations, queue, drafts)


def save_times(connection: Connection, queue: str, schedules: list[StoredSchedule]) -> None:
    """Store when each schedule is next due, and its last tick."""
    fields = ("name", "due_at", "last_at", "last_id")
    if updates := [{"queue": queue} | {f: getattr(it, f) for f in fields} for it in schedules]:
        connection.write_many("schedules.save_times", updates)


def _advance(queue: str, schedule: StoredSchedule, now: float) -> bool:
    """Move a schedule on, and tell whether it could be read. This host may lack its time zone."""
    try:
        schedule.due_at = _stored_recurrence(schedule.when, schedule.tz).after(now, schedule.due_at)
    except ConfigError as error:
        log.error("%s: schedule %r cannot tick: %s", queue, schedule.name, error)
        schedule.due_at = now + RETRY_UNREADABLE_AFTER
        return False
    return True


def _decoded(rows: list[Any]) -> list[StoredSchedule]:
    return [
        StoredSchedule(name, when, tz, _decode_tick(tick), *times)
        for name, when, tz, tick, *times in rows
    ]
