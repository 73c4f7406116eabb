"""The threads and the event loop on which handlers run, each started when first needed."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from ferryq.worker.sharing import SharedContext, per_process

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Job = Callable[[], object]
OnThread = Callable[[Job, Job], object]
Jobs = SimpleQueue[tuple[Job, Job] | None]

INTERRUPT_EVERY = 0.1

left_behind = threading.Event()
"""Set once this process has given up on a handler that was still running."""


class Executors:
    """A thread cannot be killed, so these are daemons: a stuck one is simply left behind."""

    def __init__(self, loop: "AbstractEventLoop | None" = None) -> None:
        self._idle: deque[Jobs] = deque()
        self._threads: list[Jobs] = []
        self._loop = loop
        self._exits = ExitStack()

    def on_thread(self, job: Job, then: Job) -> None:
        """Run a job, and call `then` once its thread is free for another."""
        try:
            jobs = self._idle.pop()
        except IndexError:
            self._threads.append(jobs := SimpleQueue())
            threading.Thread(target=self._serve, args=[jobs], name="ferryq", daemon=True).start()
        jobs.put((job, then))

    def _serve(self, jobs: Jobs) -> None:
        while order := jobs.get():
            job, then = order
            try:
                job()
                self._idle.append(jobs)
            finally:
                then()
            del order, job, then  # They may refer to a connection that its owner has dropped.

    async def off_loop(self, job: Job) -> None:
        """Run a job on a thread, and ignore a cancellation, as a commit cannot be left."""
        import asyncio

        with suppress(asyncio.CancelledError):
            await run_to_end(self.on_thread, job)

    def on_event_loop(self, job: Coroutine[Any, Any, None]) -> "Future[None]":
        import asyncio

        if self._loop is None:
            self._loop = self._exits.enter_context(_process_loop().use())
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    @contextmanager
    def holding(self, manager: AbstractAsyncContextManager[object]) -> Iterator[None]:
        """Keep an async context manager entered on the event loop, in one task, for a block."""
        import asyncio

        entered: Future[None] = Future()
        released: Future[None] = Future()

        async def hold() -> None:
            async with manager:
                entered.set_result(None)
                await asyncio.wrap_future(released)

        task = self.on_event_loop(hold())
        try:
            wait([entered, task], return_when=FIRST_COMPLETED)
            if not entered.done():
                task.result()
            yield
        finally:
            released.set_result(None)
            task.result()

    def close(self) -> None:
        for jobs in self._threads:
            jobs.put(None)
        self._exits.close()


async def run_to_end(
    on_thread: OnThread, job: Callable[[], T], interrupt: Job | None = None, grace: float = 0
) -> T:
    """Call `job` on a thread. A cancellation waits for its end, so no connection is left busy.

    If that takes longer than `grace`, `interrupt` is called on another thread to stop it.
    """
    import asyncio

    loop, ended, outcome = asyncio.get_running_loop(), asyncio.Event(), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    def tell_loop() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    on_thread(run, tell_loop)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        interrupt_at = monotonic() + grace
        while not ended.is_set():
            with suppress(asyncio.CancelledError, Exception):
                if interrupt and not outcome.done() and monotonic() >= interrupt_at:
                    interrupt_at = monotonic() + INTERRUPT_EVERY
                    await run_to_end(on_thread, interrupt)
                await asyncio.wait_for(ended.wait(), INTERRUPT_EVERY)
        raise
    return outcome.result()


def on_loops_thread(job: Job, then: Job) -> None:
    """Do as `Executors.on_thread` does, on the limited threads of the running event loop."""
    import asyncio

    asyncio.get_running_loop().run_in_executor(None, job).add_done_callback(lambda _: then())


def on_transactions_thread(job: Job, then: Job) -> None:
    """Do as `Executors.on_thread` does, for work in an open transaction.

    With any limit, those that wait for a lock could take every thread from the one that holds it.
    """
    _transactions_threads().on_thread(job, then)


@contextmanager
def _running_loop() -> Iterator["AbstractEventLoop"]:
    import asyncio

    loop = asyncio.new_event_loop()

    def run() -> None:
        # Closing the runner cancels what handlers have left running.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    threading.Thread(target=run, name="ferryq", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)


_transactions_threads = per_process(Executors)
_process_loop = per_process(lambda: SharedContext(_running_loop))
"""Workers with no loop of their program's share one, as they share what a lifespan made."""
