"""No connection may cross a fork: the child would believe it held the parent's locks."""

import os
import threading
import time
import weakref

from ferryq.storage.database import opened
from ferryq.storage.link import Link
from ferryq.storage.sqlite.connection import Connection

PATIENCE = 1.0

in_use: dict[Link, int] = {}
"""The links that are out of their pools, and the threads that have them."""
lingering: set[weakref.ref[Connection]] = set()
"""Connections that stay open until a cursor, which may still be read, is dropped."""
inherited: set[str] = set()
"""Files that were open at the fork that made this process, which therefore must not use them."""
gate = threading.RLock()
_unclosable: list[Link] = []


def _before() -> None:
    gate.acquire()
    deadline, me = time.monotonic() + PATIENCE, threading.get_ident()
    while any(thread != me for thread in list(in_use.values())) and time.monotonic() < deadline:
        time.sleep(0.001)
    for database in list(opened):
        if database.dialect == "sqlite":
            database.close()
    while lingering:
        if connection := lingering.pop()():
            connection.shut()


def _in_child() -> None:
    # Closing them here would roll back, or checkpoint under, the parent.
    _unclosable.extend(in_use)
    inherited.update(link.database.location for link in in_use)
    in_use.clear()
    gate.release()


os.register_at_fork(before=_before, after_in_parent=gate.release, after_in_child=_in_child)
