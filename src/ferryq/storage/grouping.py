"""Sends that one event loop awaits at the same time share a commit. None waits for company."""

import asyncio
from collections.abc import Callable
from functools import partial

from ferryq.storage.rows import Draft

LARGEST_GROUP = 500

Send = tuple[str, Draft]
Awaited = tuple[Send, asyncio.Future[str]]


class Grouping:
    def __init__(self, write: Callable[[list[Send]], list[str]]) -> None:
        self._write = write
        self._waiting: dict[asyncio.AbstractEventLoop, list[Awaited]] = {}
        """Has an entry for each loop with a write under way, or about to be."""

    async def send(self, name: str, draft: Draft) -> str:
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._write_next, loop)
        id: asyncio.Future[str] = loop.create_future()
        self._waiting[loop].append(((name, draft), id))
        return await id

    def _write_next(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = [(send, id) for send, id in self._waiting.pop(loop) if not id.cancelled()]
        if waiting:
            group, self._waiting[loop] = waiting[:LARGEST_GROUP], waiting[LARGEST_GROUP:]
            try:
                written = loop.run_in_executor(None, self._write, [send for send, _ in group])
            except RuntimeError as shutting_down:
                (written := loop.create_future()).set_exception(shutting_down)
            written.add_done_callback(partial(self._answer, group))

    def _answer(self, group: list[Awaited], written: asyncio.Future[list[str]]) -> None:
        error = asyncio.CancelledError() if written.cancelled() else written.exception()
        for place, (_, id) in enumerate(group):
            if id.cancelled():
                continue
            if error:
                id.set_exception(error)
            else:
                id.set_result(written.result()[place])
        self._write_next(written.get_loop())
