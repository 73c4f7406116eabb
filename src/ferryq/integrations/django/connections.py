"""The connections that Django opens on a worker's threads, where no request ends them."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from django.db import close_old_connections, connections

# With the default CONN_MAX_AGE of 0, connecting would take most of a quick task's time.
REUSED_FOR = 5.0


class Kept:
    """One thread's open connections, which are closed when it ends."""

    def __init__(self) -> None:
        self.by_alias: dict[str, Any] = {}
        weakref.finalize(self, _close, self.by_alias, os.getpid()).atexit = False


_thread = threading.local()


@contextmanager
def tidied() -> Iterator[None]:
    """Around user code: as around a request, broken and old connections are closed."""
    close_old_connections()
    try:
        yield
    finally:
        for wrapper in connections.all(initialized_only=True):
            _keep(wrapper)
            wrapper.close_if_unusable_or_obsolete()


def _keep(wrapper: Any) -> None:
    if wrapper.connection is None or getattr(wrapper, "pool", None):
        return
    if not hasattr(_thread, "kept"):
        _thread.kept = Kept()
    if _thread.kept.by_alias.get(wrapper.alias) is not wrapper.connection:
        _thread.kept.by_alias[wrapper.alias] = wrapper.connection
        if wrapper.close_at is not None:
            wrapper.close_at = max(wrapper.close_at, monotonic() + REUSED_FOR)


def _close(by_alias: dict[str, Any], owner: int) -> None:
    # A fork ends every other thread in the child, whose connections are still the parent's.
    if os.getpid() == owner:
        for connection in by_alias.values():
            connection.close()
