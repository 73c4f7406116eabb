"""Reading figures with a deadline, so that a database that hangs is reported and not waited for."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ferryq.app import App
from ferryq.errors import Unavailable
from ferryq.storage.database import failing_fast
from ferryq.storage.monitor import wait_for_write_lock

DEADLINE = 8.0
PROBE_DEADLINE = 4.0
LONGEST_LOCK = 90.0
"""A write lock that is held for this long makes sends fail."""
STEP = 0.25
MOST_OVERDUE = 8
"""Each read that hangs keeps a thread and a connection, so no more begin once this many do."""

T = TypeVar("T")

_overdue: WeakKeyDictionary[App, deque[Future[Any]]] = WeakKeyDictionary()
_lock_waits: WeakKeyDictionary[App, tuple[float, Future[None]]] = WeakKeyDictionary()


class Locked(Unavailable):
    """The messages can be read, but one connection keeps all others from writing."""


def read_within(app: App, read: Callable[[], T], seconds: float = DEADLINE) -> T:
    """Give what `read` returns, or raise `Unavailable` once it has taken this long.

    It runs on a thread of its own, outside any transaction that the caller is in.
    """
    overdue = _overdue.setdefault(app, deque(maxlen=MOST_OVERDUE))
    if sum(not each.done() for each in list(overdue)) < MOST_OVERDUE:
        answer = _started(read)
        # Counting steps keeps a stall of this process from being blamed on the database.
        for _ in range(max(1, round(seconds / STEP))):
            if wait([answer], STEP).done:
                return answer.result()
        overdue.append(answer)
    store = app.store
    silent = store.database.label + (" or its broker" if store.carrier else "")
    raise Unavailable(f"{silent} has not answered in {seconds:g} s; check that it is running")


def check_health(app: App, seconds: float = PROBE_DEADLINE) -> None:
    """Raise `StorageError` if messages cannot be read in this time, or have long been locked."""

    def read() -> None:
        with app.store.monitor() as monitor:
            monitor.ping()

    read_within(app, read, seconds)
    if app.store.database.single_writer:
        _check_write_lock(app)


def _check_write_lock(app: App) -> None:
    """A batch may hold the lock for longer than a probe lasts, so one wait spans many probes."""
    database = app.store.database
    since, waiting = _lock_waits.get(app, (0.0, None))
    if not waiting or waiting.done():
        _lock_waits[app] = database.now(), _started(partial(wait_for_write_lock, database))
    elif database.now() - since > LONGEST_LOCK:
        raise Locked(f"{database.label} is locked; end the other connection's write transaction")


def _started(read: Callable[[], T]) -> Future[T]:
    answer: Future[T] = Future()

    def run() -> None:
        try:
            with failing_fast():
                answer.set_result(read())
        except BaseException as error:
            answer.set_exception(error)

    # An executor would join its threads at exit, and so hang with the database.
    threading.Thread(target=run, name="ferryq-read", daemon=True).start()
    return answer
