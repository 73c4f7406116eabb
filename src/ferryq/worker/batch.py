"""One transaction shared by many messages: run their handlers, then commit or roll back."""

import os
import threading
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from time import monotonic
from typing import Any, NoReturn

from ferryq.errors import TransactionError
from ferryq.policy.batching import Closed
from ferryq.storage.database import lending
from ferryq.storage.link import Link, Terms
from ferryq.storage.rows import Reply, Row, Setback
from ferryq.worker import delivery, slots
from ferryq.worker.delivery import Call
from ferryq.worker.desk import LOOK_AROUND_EVERY
from ferryq.worker.failures import HandlerTimeout, Unfit
from ferryq.worker.feed import Feed
from ferryq.worker.handlers import Form, Handler, Scope

TAKES_LIST = Form.TRANSACTED_MANY  # an enum's member is slow to look up


class Batch:
    def __init__(self, feed: Feed, link: Link, rows: list[Row], *, yields: bool) -> None:
        self.feed, self.link, self.rows = feed, link, rows
        self.batch_id: str | None = os.urandom(8).hex()
        self.reached = 0
        """How many of the rows are behind it."""
        self.running: Row | None = None
        """The row whose handler is running, if that handler has no other."""
        self.unfit: list[Setback] = []
        self.passed_over: list[Row] = []
        """Rows that must now wait for an unfit one with their order key."""
        self.handled: list[Row] = []
        self.closed: Closed | None = None
        self.began_at = self.handling_time = 0.0
        self.deadline: float | None = None
        self.fate = threading.Lock()
        """Taken once: by the slot to commit or recover, or by the dispatcher to abandon."""
        self.decided = False
        self.rolled_back = threading.Lock()
        """Free once an abandoned batch's connection is no longer in another thread's hands."""
        self.rolled_back.acquire()
        self._yields = yields
        self._replies: list[Reply] = []
        self._scopes: dict[Callable[[Any], Scope], Scope] = {}
        self._next_look = 0.0

    def run(self) -> None:
        """Commit the rows up to `reached`, or raise with the transaction still to roll back."""
        feed, link, source = self.feed, self.link, self.feed.desk.source
        rules = feed.batching.rules
        link.begin(
            Terms(
                lent=True,
                by_worker=True,
                isolation=rules.isolation,
                batch_of=feed.name if len(self.rows) > 1 else None,
                contended=feed.batching.contended(monotonic()),
                timeout=rules.timeout,
            )
        )
        self.began_at = monotonic()
        self.deadline = self.began_at + rules.timeout
        wanted = source.unhandled(link, feed.name, self.rows)
        with lending(link):
            self._handle(None if wanted is self.rows else {id(row) for row in wanted})
        self.handling_time = monotonic() - self.began_at
        if self.handling_time > rules.timeout or not self.decide():
            raise HandlerTimeout(rules.timeout)
        self.running = None
        if not self.handled:
            link.rollback()
            return
        source.record(link, feed.name, self.handled, self._replies)
        rings = set(link.rings)
        link.commit()
        source.confirm(feed.name, self.handled)
        feed.desk.heard(rings)

    def decide(self) -> bool:
        """Whether the slot, rather than the dispatcher, decides how this batch ends."""
        self.decided = self.decided or self.fate.acquire(blocking=False)
        return self.decided

    def abandon(self) -> None:
        slots.left_behind.set()
        try:
            self.link.abandon()
        finally:
            self.rolled_back.release()

    def close_scopes(self, committed: bool) -> None:
        for scope in self._scopes.values():
            scope.close(committed)

    def _handle(self, wanted: set[int] | None) -> None:
        """Rows that are not `wanted` have been handled before, and are only settled."""
        feed, calls_for, intact = self.feed, self.feed.deliveries.calls, self.link.intact
        connection, handled = self.link.connection, self.handled
        listed: list[Call] = []
        for place, row in enumerate(self.rows):
            self.reached = place
            if (feed.urgent or monotonic() >= self._next_look) and self._closes_before(row):
                break
            if self.unfit and self._waits_for_unfit(row):
                continue
            try:
                calls = calls_for(row, self) if wanted is None or id(row) in wanted else []
            except Unfit as unfit:
                self.unfit.append(feed.setback(row, unfit))
                continue
            as_list = calls and calls[0][0].form is TAKES_LIST
            if as_list and not row.parts:
                listed += calls
                handled.append(row)
                continue
            if listed:
                self._call_with_lists(listed, None)
                listed = []
            handled.append(row)
            if as_list:
                self._call_with_lists(calls, row)
                continue
            self.running = row
            for handler, message in calls:
                if handler.scope is None:
                    result = handler.function(message, connection)
                else:
                    result = self._call(handler, message)
                if not intact():
                    self.link.verify()
                if result is not None or row.extras is not None:
                    self._replies += delivery.replies(row, result)
        else:
            self.reached = len(self.rows)
        if listed:
            self._call_with_lists(listed, None)

    def _call_with_lists(self, calls: list[Call], session: Row | None) -> None:
        for handler, group in groupby(calls, itemgetter(0)):
            messages = [message for _, message in group]
            self.running = session or (messages[0]._claimed if len(messages) == 1 else None)
            result = self._call(handler, list(messages))
            self.link.verify()
            self._replies += delivery.replies_to_list(messages, result)

    def _call(self, handler: Handler, argument: Any) -> Any:
        if handler.scope is None:
            return handler.function(argument, self.link.connection)
        if handler.scope not in self._scopes:
            self._scopes[handler.scope] = handler.scope(self.link.connection)
        scope = self._scopes[handler.scope]
        result = handler.function(argument, scope.tx)
        scope.flush()
        return result

    def _closes_before(self, row: Row) -> bool:
        desk, now = self.feed.desk, monotonic()
        if now < self._next_look and not self.feed.overtaken(row):
            return False
        self._next_look = now + LOOK_AROUND_EVERY
        desk.hear()
        elapsed, started = now - self.began_at, self.reached > 0
        own_writer = desk.writer_wanted and elapsed > desk.writers_patience
        paused = row.priority not in self.feed.allowed
        self.closed = self.feed.batching.closes_early(
            elapsed if started else 0,
            stopping=desk.stopping,
            overtaken=self._yields and (paused or self.feed.overtaken(row)),
            writer_waiting=started and (own_writer or self.link.writer_waiting()),
        )
        return self.closed is not None

    def _waits_for_unfit(self, row: Row) -> bool:
        waits = any(s.delay and s.row.order_key == row.order_key is not None for s in self.unfit)
        if waits:
            self.passed_over.append(row)
        return waits

    def checkpoint(self, row: Row, state: Any) -> NoReturn:
        raise TransactionError(
            "checkpoint() needs a plain handler: a transaction can neither pause nor keep "
            "progress through a rollback"
        )
