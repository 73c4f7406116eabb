"""Waiting for a handler's return value."""

import os
import select
import threading
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from math import ceil
from time import monotonic
from typing import Any

from ferryq import bodies
from ferryq.durations import Duration, seconds
from ferryq.errors import RequestFailed, StorageError, TransactionError
from ferryq.storage import replies
from ferryq.storage.database import Database
from ferryq.storage.rings import Bell, Ring
from ferryq.storage.rows import FAILED_REPLY, RAW_REPLY, Reply

LOOK_EVERY = 1.0
LINGER = 2.0


class ReplyListener:
    """One thread that serves all of an app's waiters, and runs only while there are any."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._waiters: dict[Future[Reply], str] = {}
        self._lock = threading.Lock()
        self._listening = False

    def expect(self, token: str) -> Future[Reply]:
        """Cancel the future to stop waiting."""
        if self._process != os.getpid():
            self._reset()
        future: Future[Reply] = Future()
        with self._lock:
            if not self._listening:
                bell, self._listening = self.database.listen(), True
                threading.Thread(target=self._listen, args=[bell], daemon=True).start()
            self._waiters[future] = token
        future.add_done_callback(self._waiters.pop)
        self._look({token})
        return future

    def _listen(self, bell: Bell) -> None:
        looked_at = wanted_at = monotonic()
        with closing(bell):
            while True:
                poll = select.poll()
                for descriptor in bell.filenos():
                    poll.register(descriptor, select.POLLIN)
                poll.poll(ceil(LOOK_EVERY * 1000))
                rings, waiting = bell.hear(), set(self._waiters.copy().values())
                if Ring("reply") in rings or monotonic() - looked_at >= LOOK_EVERY:
                    looked_at = monotonic()
                    self._look(waiting)
                else:
                    self._look(waiting & {ring.name for ring in rings if ring.about == "reply"})
                with self._lock:
                    if self._waiters:
                        wanted_at = monotonic()
                    elif monotonic() - wanted_at > LINGER:
                        self._listening = False
                        return

    def _look(self, tokens: set[str]) -> None:
        found = {}
        if tokens:
            with suppress(StorageError), self.database.link() as link:
                found = {reply.token: reply for reply in replies.read(link, list(tokens))}
        for future, token in self._waiters.copy().items() if found else ():
            if token in found:
                with suppress(InvalidStateError):
                    future.set_result(found[token])


class Request:
    """A message that was sent for its reply. Call `result`, or await it."""

    def __init__(self, id: str, token: str, listener: ReplyListener) -> None:
        self.id = id
        self._token, self._listener = token, listener
        self._sent_in = listener.database.loan()
        self._reply: Reply | None = None

    def result(self, timeout: Duration | None = None) -> Any:
        """The handler's return value. Raises RequestFailed or TimeoutError if none comes."""
        if not self._reply:
            future = self._expect()
            try:
                self._reply = _successful(future.result(_limit(timeout)))
            except TimeoutError:
                raise self._late(timeout) from None
            finally:
                future.cancel()
        return _value(self._reply)

    async def aresult(self, timeout: Duration | None = None) -> Any:
        import asyncio

        if not self._reply:
            future = asyncio.wrap_future(await asyncio.to_thread(self._expect))
            try:
                self._reply = _successful(await asyncio.wait_for(future, _limit(timeout)))
            except TimeoutError:
                raise self._late(timeout) from None
        return _value(self._reply)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.aresult().__await__()

    def _expect(self) -> Future[Reply]:
        database = self._listener.database
        if (loan := database.loan()) and loan is self._sent_in:
            raise TransactionError(
                "no worker can see this request before its transaction commits; "
                "wait for the reply after the transaction"
            )
        future = self._listener.expect(self._token)
        if loan and database.single_writer and future.cancel():
            raise TransactionError(
                "no reply can commit while this transaction holds SQLite's write lock; "
                "wait for it after the transaction"
            )
        return future

    def _late(self, timeout: Duration | None) -> TimeoutError:
        committed = "did its transaction commit, and " if self._sent_in else ""
        return TimeoutError(
            f"no reply to {self.id!r} within {_limit(timeout):g} s; {committed}is a worker running?"
        )


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else min(seconds(timeout, "timeout"), threading.TIMEOUT_MAX)


def _successful(reply: Reply) -> Reply:
    """A failure is not remembered, as a redrive may yet bring a reply."""
    if reply.outcome == FAILED_REPLY:
        raise RequestFailed(reply.value.decode())
    return reply


def _value(reply: Reply) -> Any:
    return reply.value if reply.outcome == RAW_REPLY else bodies.decode(reply.value)
