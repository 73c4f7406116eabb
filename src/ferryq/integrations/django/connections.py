"""The connections that Django opens on a worker's threads, where no request ends them."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import close_old_connections, connections

AsyncHandler = Callable[[Any], Awaitable[Any]]

# With the default CONN_MAX_AGE of 0, connecting would take most of a quick task's time.
REUSED_FOR = 5.0


class Kept:
    """One thread's open connections, which are closed when it ends."""

    def __init__(self) -> None:
        self.by_alias: dict[str, Any] = {}
        weakref.finalize(self, _close, self.by_alias, os.getpid()).atexit = False


_thread = threading.local()
_of_task: ContextVar[ThreadSensitiveContext | None] = ContextVar("ferryq_django", default=None)


@contextmanager
def tidied() -> Iterator[None]:
    """Around user code: as around a request, broken and old connections are closed."""
    close_old_connections()
    try:
        yield
    finally:
        _tidy()


def tidied_async(handler: AsyncHandler) -> AsyncHandler:
    """An async handler's queries run on a thread, by default one for the whole process.

    Closing that one's connection could cut off another handler's cursor. So, like an ASGI request,
    each slot's task gets a thread of its own, which its first query starts.
    """

    async def run(message: Any) -> Any:
        context = _of_task.get() or _start_context()
        try:
            return await handler(message)
        finally:
            if thread := SyncToAsync.context_to_thread_executor.get(context):
                thread.submit(_tidy)  # ahead of the next message's queries

    return run


def _start_context() -> ThreadSensitiveContext:
    def end(_: object) -> None:
        if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
            thread.shutdown(wait=False)

    context = ThreadSensitiveContext()
    _of_task.set(context)
    SyncToAsync.thread_sensitive_context.set(context)
    if task := asyncio.current_task():
        task.add_done_callback(end)
    return context


def _tidy() -> None:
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
