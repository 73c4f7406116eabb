"""A worker, run in the foreground until a signal, or in the background for a block."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ferryq.errors import ConfigError, TransactionError
from ferryq.storage.store import Store
from ferryq.worker.executors import Executors
from ferryq.worker.loop import Loop
from ferryq.worker.meter import Report
from ferryq.worker.plans import WorkerPlan

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_programs_handlers: dict[int, Any] = {}
"""The signal handlers that a running worker has replaced."""


class Worker:
    """Handles an app's messages. Call `run`, or use it in a `with` or `async with` block."""

    def __init__(self, plan: WorkerPlan, store: Store) -> None:
        self.plan = plan
        """The queues and pools that it serves."""
        self._store = store
        self._loop: Loop | None = None
        self._driving = threading.Lock()
        self._failure: BaseException | None = None
        self._stopped = self._running = False
        self.signalled: int | None = None
        """The signal that stopped `run`, if one did."""

    @property
    def report(self) -> Report:
        """What the worker has done so far."""
        return self._loop.meter.report if self._loop else Report()

    @property
    def busy(self) -> bool:
        """Whether a handler is running right now."""
        return bool(self._loop and self._loop.slots.running)

    def run(self) -> Report:
        """Work until SIGTERM, Ctrl-C or `stop`. A second signal ends the grace period."""
        self.signalled = None
        try:
            with self._stopped_by_signals():
                self._run(self._open(None))
        finally:
            self._stopped = False
        return self.report

    def run_within_program(self) -> Report:
        """Call `run`, and then let a signal that stopped the worker take its usual effect."""
        report = self.run()
        if self.signalled:
            signal.raise_signal(self.signalled)
        return report

    def stop(self, grace: float | None = None) -> None:
        """Stop claiming, commit what is done, and release the rest within the grace period."""
        self._stopped = True
        if self._loop:
            self._loop.stop(self.plan.grace if grace is None else grace)

    def __enter__(self) -> Self:
        self._start(None)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self._run_or_wait(self._loop)
        except BaseException:  # as in `run`, a signal at this point ends the grace period
            self.stop(0)
            self._run_or_wait(self._loop)
            raise
        finally:
            failure, self._failure, self._stopped = self._failure, None, False
        if failure:
            raise failure

    async def __aenter__(self) -> Self:
        """Async handlers then run on the caller's loop, and can share its clients."""
        import asyncio

        starting = asyncio.create_task(asyncio.to_thread(self._start, asyncio.get_running_loop()))

        async def undo() -> None:
            await starting
            await self.__aexit__()

        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:  # which does not reach the thread
            self.stop()
            await asyncio.shield(undo())
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        self.stop()  # before any await, at which a cancelled task may end
        await asyncio.shield(asyncio.to_thread(self.__exit__))

    def _start(self, event_loop: "AbstractEventLoop | None") -> None:
        loop = self._open(event_loop)
        run = partial(self._run_or_wait, loop)
        try:
            threading.Thread(target=run, name="ferryq loop", daemon=True).start()
        except BaseException:  # Ctrl-C, perhaps with the thread already at work
            self.__exit__()
            raise

    def _run_or_wait(self, loop: Loop | None) -> None:
        """The first thread to come runs the loop, and any other waits for its end."""
        with self._driving:
            if loop and loop is self._loop and self._running:
                try:
                    self._run(loop)
                except BaseException as failure:
                    self._failure = failure
                    raise

    def _open(self, event_loop: "AbstractEventLoop | None") -> Loop:
        if self._running:
            raise ConfigError("this worker is already running; call app.worker() for another")
        if self._store.database.current():
            raise TransactionError("a worker cannot run inside a transaction; start it outside")
        if carrier := self._store.carrier:
            for setting in (it for queue in self.plan.queues.values() for it in queue.limits.names):
                carrier.require(setting)
        self._loop = Loop(self.plan, self._store.source(self.plan.lease), Executors(event_loop))
        self._loop.open()
        self._running = True
        if self._stopped:
            self.stop()
        return self._loop

    def _run(self, loop: Loop) -> None:
        try:
            loop.run()
        finally:
            self._running = False

    @contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        def on_signal(number: int, _: object) -> None:
            # Noted before any call, in which a second signal can interrupt this one.
            repeated, self.signalled = self.signalled, number
            self.stop(0 if repeated else None)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                _programs_handlers[number] = signal.signal(number, on_signal) or signal.SIG_DFL
            yield
        finally:
            _restore_signals()


def _restore_signals() -> None:
    while _programs_handlers:
        signal.signal(*_programs_handlers.popitem())


# A child that a handler forks has no worker to stop, and would ignore the signals.
os.register_at_fork(after_in_child=_restore_signals)
