"""Running the blocking code of a `tx` on an event loop, without blocking the loop.

An `async def` transacted handler runs in a greenlet. Where the code under it would wait, the wait
goes to a thread and the greenlet is suspended. So the guards and the pipeline are written once, a
pipelined write costs no thread, and even a property such as `rowcount` can wait for its answer.
"""

import asyncio
import threading
import types
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from ferryq.errors import TransactionError
from ferryq.worker.executors import on_transactions_thread, run_to_end

T = TypeVar("T")


class Suspendable(greenlet):  # type: ignore[misc]
    """A greenlet whose parent passes on to its task whatever it waits for."""


def _serve() -> None:
    while True:
        child = getcurrent()
        child.result, child.job = child.job(), None
        del child  # Python cannot collect a suspended greenlet that refers to itself.
        getcurrent().parent.switch()


_spare = threading.local()
"""Each thread's last greenlet, since making one would add a third to a quick handler's time."""


async def suspendable(function: Callable[..., T], *args: Any) -> T:
    """Call a function that may use `wait_for`, in the caller's task and context."""
    child, parent = vars(_spare).pop("child", None), getcurrent()
    if child is None:
        child = Suspendable(_serve)
    child.job, child.parent, child.gr_context = partial(function, *args), parent, parent.gr_context
    awaited = child.switch()
    while child.job:
        try:
            await _to_task(awaited)
        except BaseException as error:
            awaited = child.throw(type(error), error, error.__traceback__)
        else:
            awaited = child.switch()
    result: T = child.result
    _spare.child, child.result, child.gr_context = child, None, None
    return result


@types.coroutine
def _to_task(awaited: object) -> Generator[object, None, None]:
    yield awaited


def can_suspend() -> bool:
    """Tell whether the caller may use `wait_for`."""
    return type(getcurrent()) is Suspendable


def wait_for(awaitable: Awaitable[T]) -> T:
    """Await from a function that `suspendable` has called, at any depth."""
    steps, parent = awaitable.__await__(), getcurrent().parent
    assert parent is not None
    advance: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            awaited = advance(value)
        except StopIteration as returned:
            return returned.value  # type: ignore[no-any-return]
        try:
            parent.switch(awaited)
            advance, value = steps.send, None
        except BaseException as error:
            advance, value = steps.throw, error


def off_loop(job: Callable[[], T], interrupt: Callable[[], object] | None = None) -> T:
    """Call `job`, on a thread if the caller can be suspended meanwhile.

    A cancellation calls `interrupt` and waits for the job, so that the connection is not left busy.
    """
    if not can_suspend():
        return job()
    return wait_for(run_to_end(on_transactions_thread, job, interrupt))


class TaskLock:
    """A reentrant lock that is owned by a task or, where no loop is running, by a thread."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._owner: object = None
        self._deputy: int | None = None
        """The thread that is doing a job for the owner."""
        self._depth = 0
        self._waiters: deque[Future[None]] = deque()

    def acquire(self) -> None:
        if (caller := _caller()) != self._owner and caller != self._deputy:
            while not self._mutex.acquire(False):
                self._wait(caller)
            self._owner = caller
        self._depth += 1

    def release(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._mutex.release()
            if self._waiters:
                self._wake_next()

    __enter__, __exit__ = acquire, release

    async def __aenter__(self) -> None:
        await suspendable(self.acquire)

    async def __aexit__(self, *_: object) -> None:
        self.release()

    async def on_thread(self, job: Callable[[], T]) -> T:
        """Hold the lock while a thread, which may acquire it again, does a job."""
        if can_suspend():
            return self._delegate(job)
        return await suspendable(self._delegate, job)

    def _delegate(self, job: Callable[[], T]) -> T:
        def as_deputy() -> T:
            self._deputy = threading.get_ident()
            try:
                return job()
            finally:
                self._deputy = None

        with self:
            return off_loop(partial(copy_context().run, as_deputy))

    def take_over(self) -> None:
        """Become the owner, to go on with work for which another task has acquired the lock."""
        self._owner = _caller()

    def _wait(self, caller: object) -> None:
        if can_suspend():
            self._suspend()
        elif isinstance(caller, int) or not isinstance(self._owner, asyncio.Task):
            with self._mutex:
                pass
            self._wake_next()
        else:
            raise TransactionError(
                "another task is using this tx, and a blocking call cannot wait for it; "
                "await that task first, or send with `await queue.asend(...)`"
            )

    def _suspend(self) -> None:
        self._waiters.append(released := Future[None]())
        try:
            if self._mutex.locked():
                wait_for(asyncio.wrap_future(released))
        except BaseException:
            if not released.cancel():
                self._wake_next()
            raise
        released.cancel()

    def _wake_next(self) -> None:
        with suppress(IndexError):
            while not (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                pass
            waiter.set_result(None)


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.get_ident()
    except RuntimeError:
        return threading.get_ident()


class AsyncFace:
    """An object of an asynchronous driver's class, whose work a blocking object does."""

    blocking: Any

    def end_call(self) -> None:
        """For a `tx`, end the call of the handler that was given it."""
        self.blocking.ferryq_transaction.connection.exit_handler()
