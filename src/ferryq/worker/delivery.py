"""From a claimed row to a handler's messages."""

from collections.abc import Callable, Container
from typing import Any

from ferryq.message import Handling, Message
from ferryq.model import bodies
from ferryq.model.rows import Extras, Row
from ferryq.policy.retry import Verdict
from ferryq.policy.scheduler.lists import ListRules
from ferryq.policy.scheduler.plans import QueueTraits
from ferryq.policy.scheduler.suspects import SUSPECT_AFTER
from ferryq.storage.maintenance import EXPIRED
from ferryq.storage.settlement import WORKER_DIED
from ferryq.worker.failures import Failed, Undeliverable, Withdrawn, judge, text_of
from ferryq.worker.handlers import Handler
from ferryq.worker.plans import QueuePlan

LOOK_FOR_HANDLER_EVERY = 5.0

Call = tuple[Handler, Message[Any]]


class Deliveries:
    """Makes the calls of one queue's handlers. It never changes, so any thread may use it."""

    def __init__(
        self, queue: QueuePlan, now: Callable[[], float], cancelled: Container[tuple[int, int]] = ()
    ) -> None:
        self._queue, self._now, self._cancelled = queue, now, cancelled
        self.kinds = queue.kinds
        self._by_kind, self._fallback = queue.handlers, queue.handlers.get(None)
        self.has_async_batches = any(it.has_async_tx for it in queue.handlers.values())
        self._has_one_form = len({handler.form for handler in queue.handlers.values()}) == 1

    def traits(self, *, lingers: bool, claims_with_commits: bool) -> QueueTraits:
        """Describe the queue. A drain expects nothing more, so its lists should not linger."""
        queue = self._queue
        lists = {
            kind: rules if lingers else ListRules(rules.size)
            for kind, handler in queue.handlers.items()
            if (rules := handler.list_rules)
        }
        by_kind = {kind: lists.get(kind) for kind in queue.handlers}
        fallback = by_kind.get(None)
        return QueueTraits(
            queue.name,
            queue.rules,
            queue.has_plain,
            self.is_transacted,
            queue.aging,
            queue.targets,
            rate_limited=queue.rate is not None and not lists,
            rate_counts_calls=queue.rate is not None and bool(lists),
            longest_list=queue.longest_list,
            list_rules=lambda row: by_kind.get(row.kind, fallback),
            # Which ticks of a timer are this app's own takes a look of its own.
            claims_with_commits=claims_with_commits and not queue.timer,
            limited=bool(queue.limits.names),
        )

    def handler(self, row: Row) -> Handler:
        """Find a row's handler. Only kinds that have one are claimed."""
        return self._by_kind.get(row.kind) or self._by_kind[None]

    def is_transacted(self, row: Row) -> bool:
        return self.handler(row).rules is not None

    def must_stay_claimed(self, rows: list[Row]) -> bool:
        """Tell whether rows hold an order key or a place for as long as their handler runs."""
        return self._queue.limits.counts_places or any(row.order_key for row in rows)

    def same_form_as(self, first: Row) -> Callable[[Row], bool] | None:
        """Give a test for the rows that may follow this one in a slot, or None if all may."""
        form = self.handler(first).form
        return None if self._has_one_form else lambda row: self.handler(row).form is form

    def is_cancelled(self, row: Row) -> bool:
        return (row.seq, row.claim) in self._cancelled

    def failed(self, row: Row, error: BaseException) -> Failed:
        return judge(
            row, Withdrawn() if self.is_cancelled(row) else error, self.handler(row).retries
        )

    def calls(self, row: Row, handling: Handling) -> list[Call]:
        """Give the row's message, or its session's, with freshly decoded bodies."""
        if self._cancelled and self.is_cancelled(row):
            raise Withdrawn
        if (
            row.crashes
            and abs(row.crashes) >= SUSPECT_AFTER
            and row.attempts >= self.handler(row).retries.attempts
        ):
            raise Undeliverable.discarded(WORKER_DIED)
        # A message that started in time does not expire because its batch is replayed.
        if row.expires_at is not None and not row.started:
            if row.expires_at <= self._now():
                raise Undeliverable.discarded(EXPIRED)
            row.started = True
        try:
            if row.parts is None:
                handler = self._by_kind.get(row.kind) or self._by_kind[None]
                body = handler.decode(row.body) if row.extras is None else _body(handler, row)
                return [(handler, Message(body, row, row, handling))]
            return [self._member(member, row, handling) for member in row.members()]
        except Undeliverable:
            raise
        except BaseException as error:
            cause = text_of(error) or type(error).__name__
            raise Undeliverable(f"the body is not valid: {cause}") from error

    def _member(self, member: Row, session: Row, handling: Handling) -> Call:
        if not (handler := self._by_kind.get(member.kind, self._fallback)):
            waiting = Verdict(charged=False, delay=LOOK_FOR_HANDLER_EVERY)
            raise Undeliverable(f"waiting for a worker that also handles {member.kind!r}", waiting)
        if handler.form is not self.handler(session).form:
            raise Undeliverable("the kinds in a session must all have handlers of the same form")
        return handler, Message(_body(handler, member), member, session, handling)


def rows_of(messages: list[Message[Any]]) -> list[Row]:
    """Give the claimed rows that hold these messages, each once."""
    return list({id(it._claimed): it._claimed for it in messages}.values())


def _body(handler: Handler, row: Row) -> Any:
    if row.extras is not None and handler.decode is bodies.decode and Extras.unpack(row.extras).raw:
        return row.body
    return handler.decode(row.body)
