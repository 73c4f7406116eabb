"""A slot that runs plain handlers, on a thread or on the event loop."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any

import msgspec

from ferryq import bodies
from ferryq.errors import CommitUnknown, Unavailable
from ferryq.policy.ordering import Rank
from ferryq.policy.retry import AFTER_OUTAGE
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Extras, Reply, Row
from ferryq.worker import delivery, slots
from ferryq.worker.delivery import Call
from ferryq.worker.desk import LOOK_AROUND_EVERY, PAUSE_AFTER_OUTAGE
from ferryq.worker.failures import HandlerTimeout, Unfit
from ferryq.worker.feed import Feed
from ferryq.worker.handlers import Form
from ferryq.worker.run import Run

COLLECT_EVERY = 0.02

log = logging.getLogger("ferryq")


class PlainRun(Run):
    form = Form.PLAIN

    def __init__(
        self, feed: Feed, ended: Callable[[Run], None], should_lend: Callable[["PlainRun"], bool]
    ) -> None:
        super().__init__(feed, ended)
        self.paused: Future[None] | None = None
        """Set while its slot is lent, and resolved to give that back."""
        self.lends_until = inf
        """The count of its pool's claimed messages at which it resumes."""
        self.held_bytes = feed.mean_size
        self._should_lend = should_lend
        self._paused_at = 0.0
        self._row: Row | None = None
        self._timed: tuple[Row, float, float] | None = None
        """The running row, its timeout and its deadline."""
        self._unfinished: dict[int, Row] = {}
        """Whoever removes the running row from here, the slot or a timeout, settles it."""
        self._handled: deque[Row] = deque()
        self._replies: deque[Reply] = deque()

    @property
    def rank(self) -> Rank | None:
        row = self._row
        return self.feed.rank(row) if row else None

    def start(self) -> None:
        self._row = self._take()
        self.desk.slots.run(self._serve, then=self.end)

    def _serve(self) -> None:
        for row, calls in self._work():
            try:
                for handler, message in calls:
                    result = handler.function(message)
                self._succeeded(row, result)
            except BaseException as error:
                self._failed(row, error)

    def _take(self) -> Row | None:
        feed = self.feed
        try:
            row = feed.buffer.popleft()
        except IndexError:
            return None
        if (feed.urgent and feed.overtaken(row)) or feed.deliveries.handler(
            row
        ).form is not self.form:
            feed.buffer.appendleft(row)
            return None
        if len(feed.buffer) == feed.low_water:
            self.desk.wake()
        return row

    def _work(self) -> Iterator[tuple[Row, Iterable[Call]]]:
        desk, row, count = self.desk, self._row, 0
        began_at = monotonic()
        next_look = began_at + LOOK_AROUND_EVERY
        while row:
            self._row = self._unfinished[row.seq] = row
            if self.abandoned:  # by a stopping worker, which hands back all that it holds
                break
            count += 1
            try:
                calls = self.feed.deliveries.calls(row, self)
            except Unfit as unfit:
                self._failed(row, unfit)
            else:
                yield row, self._timing(row, calls) if row.parts or calls[0][0].timeout else calls
            if row.order_key and (then := self.feed.next_row()) and then.priority < row.priority:
                break  # settling frees its key, whose next message may be the more urgent
            if monotonic() >= next_look:
                desk.hear()
                next_look = monotonic() + LOOK_AROUND_EVERY
            row = None if self.abandoned or desk.stopping else self._take()
        if count:
            self.feed.pace.observe(count, monotonic() - began_at)

    def _timing(self, row: Row, calls: list[Call]) -> Iterator[Call]:
        """Each message of a session has its own timeout, and none starts once it is given up."""
        for handler, message in calls:
            timeout = handler.timeout
            self._timed = (row, timeout, monotonic() + timeout) if timeout else None
            yield handler, message
            if row.seq not in self._unfinished:
                return

    def _succeeded(self, row: Row, result: Any) -> None:
        replies = delivery.replies(row, result) if result is not None or row.extras else ()
        if self._unfinished.pop(row.seq, None):
            self._replies.extend(replies)
            self._handled.append(row)
        else:
            self.abandoned = True  # known here first, in time not to take another row

    def _failed(self, row: Row, error: BaseException) -> None:
        own = self.desk.database.label
        if isinstance(error, Unavailable | CommitUnknown) and getattr(error, "database", 0) == own:
            log.warning("%s: message %r waits out an outage, uncharged", self.feed.name, row.id)
            error = Unfit(f"waiting out an outage: {error}", AFTER_OUTAGE)
        if self._unfinished.pop(row.seq, None):
            self.desk.later(partial(self.feed.set_back, [self.feed.setback(row, error)]))
        else:
            self.abandoned = True

    def watch(self) -> None:
        if count := len(self._handled):
            outcomes = self.desk.outcomes[self.feed.name]
            outcomes.handled += [self._handled.popleft() for _ in range(count)]
            if (last := outcomes.handled[-1]).order_key and self.desk.writer_taken:
                # The key's next message is ready once a batch lets this one be settled.
                self.desk.on_ring(Ring("ready", self.feed.name, last.priority))
            outcomes.replies += [self._replies.popleft() for _ in range(len(self._replies))]
        # A run moves on to its next message without telling anyone.
        self.desk.wake_in(COLLECT_EVERY)
        if (timed := self._timed) and not self.paused:
            row, timeout, deadline = timed
            if (left := deadline - monotonic()) > 0:
                self.desk.wake_in(left)
            elif self._unfinished.pop(row.seq, None):
                self.feed.set_back([self.feed.setback(row, HandlerTimeout(timeout))])
                self.abandon()

    def abandon(self) -> None:
        self.abandoned = True
        slots.left_behind.set()
        self._unfinished.clear()
        self.end()

    def checkpoint(self, row: Row, state: Any) -> Any:
        if state is not None:
            self._save(row, state)
        if pause := self._pause():
            pause.result()

    def _save(self, row: Row, state: Any) -> None:
        extras = Extras.unpack(row.extras)
        extras.progress = msgspec.Raw(bodies.encode(state, "the state"))
        row.extras = extras.packed()
        while not self.abandoned:
            # Raised into the handler, an outage would cost the message an attempt.
            with suppress(Unavailable, CommitUnknown):
                return self.desk.source.save_extras(self.feed.name, row)
            sleep(PAUSE_AFTER_OUTAGE)
        return None

    def _pause(self) -> Future[None] | None:
        holds_locks = self.desk.database.current()  # which the urgent work may need
        if self.abandoned or self.desk.stopping or holds_locks or not self._should_lend(self):
            return None
        self._paused_at = monotonic()
        pause = self.paused = Future()
        pause.set_running_or_notify_cancel()
        self.desk.wake()
        return pause

    def resume(self) -> None:
        if self._timed:
            row, timeout, deadline = self._timed
            self._timed = row, timeout, deadline + monotonic() - self._paused_at
        pause, self.paused = self.paused, None
        if pause:
            pause.set_result(None)


class AsyncRun(PlainRun):
    form = Form.ASYNC

    def start(self) -> None:
        self._row = self._take()
        self._task = self.desk.slots.run_async(self._serve_async())

    async def _serve_async(self) -> None:
        for row, calls in self._work():
            try:
                for handler, message in calls:
                    result = await handler.function(message)
                self._succeeded(row, result)
            except BaseException as error:
                self._failed(row, error)
        self.end()

    def abandon(self) -> None:
        super().abandon()
        self._task.cancel()

    async def checkpoint(self, row: Row, state: Any) -> None:
        import asyncio

        if state is not None:
            await asyncio.to_thread(self._save, row, state)
        if pause := self._pause():
            await asyncio.wrap_future(pause)
