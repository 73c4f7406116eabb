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
from ferryq.worker.dispatcher import Dispatcher
from ferryq.worker.meter import Report
from ferryq.worker.plans import WorkerPlan
from ferryq.worker.slots import Slots

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_programs_handlers: dict[int, Any] = {}
"""The signal handlers that a running worker has replaced."""


class Worker:
    def __init__(self, plan: WorkerPlan, store: Store) -> None:
        self.plan, self._store = plan, store
        self._dispatcher: Dispatcher | None = None
        self._driving = threading.Lock()
        self._failure: BaseException | None = None
        self._stopped = self._running = False
        self.signalled: int | None = None
        """The signal that stopped `run`, if one did."""

    @property
    def report(self) -> Report:
        """What it has done so far."""
        return self._dispatcher.report if self._dispatcher else Report()

    @property
    def busy(self) -> bool:
        """Whether a handler is running right now."""
        return bool(self._dispatcher and any(pool.runs for pool in self._dispatcher.pools))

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
        """`run`, after which a signal that stopped it takes its usual effect."""
        report = self.run()
        if self.signalled:
            signal.raise_signal(self.signalled)
        return report

    def stop(self, grace: float | None = None) -> None:
        """Stop claiming, commit what is done, and release the rest within the grace period."""
        self._stopped = True
        if self._dispatcher:
            self._dispatcher.stop(self.plan.grace if grace is None else grace)

    def __enter__(self) -> Self:
        self._start(None)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self._see_through(self._dispatcher)
        except BaseException:  # as in `run`, a signal at this point ends the grace period
            self.stop(0)
            self._see_through(self._dispatcher)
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

    def _start(self, loop: "AbstractEventLoop | None") -> None:
        dispatcher = self._open(loop)
        run = partial(self._see_through, dispatcher)
        try:
            threading.Thread(target=run, name="ferryq dispatcher", daemon=True).start()
        except BaseException:  # Ctrl-C, perhaps with the thread already at work
            self.__exit__()
            raise

    def _see_through(self, dispatcher: Dispatcher | None) -> None:
        """The first thread to come runs the dispatcher, and any other waits for its end."""
        with self._driving:
            if dispatcher and dispatcher is self._dispatcher and self._running:
                try:
                    self._run(dispatcher)
                except BaseException as failure:
                    self._failure = failure
                    raise

    def _open(self, loop: "AbstractEventLoop | None") -> Dispatcher:
        if self._running:
            raise ConfigError("this worker is already running; call app.worker() for another")
        if self._store.database.current():
            raise TransactionError("a worker cannot run inside a transaction; start it outside")
        self._dispatcher = Dispatcher(self.plan, self._store, Slots(loop))
        self._dispatcher.open()
        self._running = True
        if self._stopped:
            self.stop()
        return self._dispatcher

    def _run(self, dispatcher: Dispatcher) -> None:
        try:
            dispatcher.run()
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
