"""Lifespans, which all the workers of a process share: the first enters, and the last leaves."""

import inspect
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from ferryq.errors import ConfigError
from ferryq.worker.plans import Lifespan
from ferryq.worker.sharing import SharedContext, per_process

LOCK_POLL_INTERVAL = 0.01


def shared(generator: Callable[[], Any]) -> Lifespan:
    """Make a generator function into a context manager that each worker enters."""
    own: Callable[[], Lifespan]
    if inspect.isasyncgenfunction(generator):
        own = per_process(lambda: _AsyncLifespan(generator).use)
    elif inspect.isgeneratorfunction(generator):
        own = per_process(lambda: SharedContext(contextmanager(generator)).use)
    else:
        raise ConfigError("a lifespan must be a generator function: set up, `yield`, then clean up")
    return lambda: own()()


class _AsyncLifespan:
    """The `SharedContext` of an async generator."""

    def __init__(self, generator: Callable[[], Any]) -> None:
        self._context = asynccontextmanager(generator)
        self._entered = AsyncExitStack()
        self._workers = 0
        self._lock = threading.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        async with self._locked():
            if not self._workers:
                await self._entered.enter_async_context(self._context())
            self._workers += 1
        try:
            yield
        finally:
            async with self._locked():
                self._workers -= 1
                if not self._workers:
                    await self._entered.aclose()

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Workers may be on different event loops, which cannot share an `asyncio.Lock`."""
        import asyncio

        while not self._lock.acquire(blocking=False):
            await asyncio.sleep(LOCK_POLL_INTERVAL)
        try:
            yield
        finally:
            self._lock.release()
