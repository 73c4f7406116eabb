"""The threads and the event loop on which handlers run, each started when first needed."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

Job = Callable[[], object]
Inbox = SimpleQueue[tuple[Job, Job] | None]

left_behind = threading.Event()
"""Set once this process has given up on a handler that was still running."""


class Slots:
    """A thread cannot be killed, so these are daemons: a stuck one is simply left behind."""

    def __init__(self, loop: "AbstractEventLoop | None" = None) -> None:
        self._idle: deque[Inbox] = deque()
        self._inboxes: list[Inbox] = []
        self._loop, self._owns_loop = loop, False

    def run(self, job: Job, then: Job) -> None:
        """`then` is called once the thread is free for another job."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            self._inboxes.append(inbox := SimpleQueue())
            threading.Thread(target=self._serve, args=[inbox], name="ferryq", daemon=True).start()
        inbox.put((job, then))

    def _serve(self, inbox: Inbox) -> None:
        while order := inbox.get():
            job, then = order
            try:
                job()
                self._idle.append(inbox)
            finally:
                then()

    def run_async(self, job: Coroutine[Any, Any, None]) -> "Future[None]":
        import asyncio

        if self._loop is None:
            self._loop, self._owns_loop = asyncio.new_event_loop(), True
            threading.Thread(target=_spin, args=[self._loop], name="ferryq", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        if self._loop and self._owns_loop:
            self._loop.call_soon_threadsafe(self._loop.stop)


def _spin(loop: "AbstractEventLoop") -> None:
    import asyncio

    # Closing the runner cancels what handlers have left running.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
