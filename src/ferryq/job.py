"""A message that can be followed by its id: its state, its progress and its result."""

import threading
from collections.abc import Generator
from concurrent.futures import Future
from math import inf
from typing import Any, Generic

from ferryq.errors import Cancelled, ConfigError, RequestFailed, TransactionError, UnknownJob
from ferryq.model import bodies, jobs
from ferryq.model.durations import Duration, seconds
from ferryq.model.generics import Result
from ferryq.model.jobs import JobStatus
from ferryq.model.rows import FAILED_REPLY, Extras, Reply, Stored, reply_token
from ferryq.storage.reply_listener import ReplyListener


class Job(Generic[Result]):
    """One message, from its send to its outcome. `enqueue`, `request` and `Queue.job` give one."""

    def __init__(
        self,
        listener: ReplyListener,
        queue: str,
        id: str,
        kept_for: float | None = None,
        decode: bodies.Decode = bodies.decode,
    ) -> None:
        self.id = id
        """Its message's id, by which `Queue.job` finds it in any process."""
        self.queue = queue
        """The name of the queue or topic that it was sent to."""
        self._listener, self._store, self._decode = listener, listener.store, decode
        self._database = self._store.database
        self._sent_in = None if kept_for is None else self._database.current_transaction()
        self._kept_until = self._database.now() + kept_for if kept_for else -inf
        """Until then its outcome is sure to be found, so a waiter need not look for its message."""
        self._reply: Reply | None = None

    def __repr__(self) -> str:
        return f"Job(queue={self.queue!r}, id={str(self.id)!r})"

    def status(self) -> JobStatus:
        """Read its state, progress and error as they are now.

        Raises `UnknownJob` if it has finished and its outcome is not kept, or not any longer.
        """
        found = self._store.queue(self.queue).job(self.id)
        if isinstance(found, Stored):
            return jobs.status_of_message(found, self.id)
        if found:
            return jobs.status_of_reply(found, self.id)
        raise self._unknown()

    def cancel(self) -> bool:
        """Cancel it, even while it runs. Return False if it has already finished."""
        return self._store.queue(self.queue).cancel(self.id, running=True)

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the handler's return value.

        Raises `RequestFailed` if the message became a dead letter, `Cancelled` if it was
        cancelled, and `TimeoutError` if `timeout` passes first, which leaves the message as it is.
        """
        limit = _limit(timeout)
        if not self._reply:
            future = self._expect()
            try:
                self._reply = self._successful(future.result(limit))
            except TimeoutError:
                raise self._late(limit) from None
            finally:
                future.cancel()
        return self._value(self._reply)

    async def aresult(self, timeout: Duration | None = None) -> Result:
        """Wait as `result` does, without blocking the event loop."""
        import asyncio

        limit = _limit(timeout)
        if not self._reply:
            future = await asyncio.to_thread(self._expect)
            try:
                if not future.done():
                    await asyncio.wait_for(asyncio.wrap_future(future), limit)
                self._reply = self._successful(future.result())
            except TimeoutError:
                raise self._late(limit) from None
        return self._value(self._reply)

    async def astatus(self) -> JobStatus:
        """Read its status as `status` does, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.status)

    async def acancel(self) -> bool:
        """Cancel it as `cancel` does, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.cancel)

    def __await__(self) -> Generator[Any, None, Result]:
        return self.aresult().__await__()

    def _expect(self) -> Future[Reply]:
        database = self._database
        if (current := database.current_transaction()) and current is self._sent_in:
            raise TransactionError(
                "no worker can see this job before its transaction commits; "
                "wait for the result after the transaction"
            )
        future = self._listener.expect(*self._reply_to_expect())
        if current and database.single_writer and future.cancel():
            raise TransactionError(
                "no result can commit while this transaction holds SQLite's write lock; "
                "wait for it after the transaction"
            )
        return future

    def _reply_to_expect(self) -> tuple[str, float | None]:
        """Give its reply's token and, if known, the time that tells it from an earlier send's."""
        store = self._store
        if self._database.now() < self._kept_until:
            return reply_token(self.queue, self.id), None
        if not (found := store.queue(self.queue).job(self.id)):
            raise self._unknown()
        if isinstance(found, Reply):
            return found.token, None
        if (status := jobs.status_of_message(found, self.id)).finished:
            raise _failure(status)
        extras = Extras.salvage(found.row.extras)
        if not jobs.kept_for(extras, store.declarations()[self.queue].keep_results):
            raise ConfigError(
                f"the result of {self.id!r} will not be kept, so it cannot be waited for; "
                f"give its task, or else the queue {self.queue!r}, a keep_results above zero"
            )
        return jobs.token_of(self.queue, found.row, extras), found.row.sent_at

    def _successful(self, reply: Reply) -> Reply:
        """A failure is not remembered, as retrying the dead letter may yet bring a result."""
        if reply.outcome == FAILED_REPLY:
            raise _failure(jobs.status_of_reply(reply, self.id))
        return reply

    def _value(self, reply: Reply) -> Result:
        value: Result = jobs.value_of(reply, self._decode)
        return value

    def _late(self, limit: float | None) -> TimeoutError:
        committed = "did its transaction commit, and " if self._sent_in else ""
        return TimeoutError(
            f"no result of {self.id!r} within {limit:g} s; {committed}is a worker running?"
        )

    def _unknown(self) -> UnknownJob:
        return UnknownJob(
            f"{self.queue!r} has no job {self.id!r}: its send has not committed, or it has "
            "finished and its outcome is not kept; see the queue's keep_results"
        )


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else min(seconds(timeout, "timeout"), threading.TIMEOUT_MAX)


def _failure(status: JobStatus) -> RequestFailed:
    return (Cancelled if status.state == "cancelled" else RequestFailed)(status.error)
