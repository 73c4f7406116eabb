"""From a claimed row to a handler's messages, and from what it returns to a reply."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import chain
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ferryq import bodies
from ferryq.message import Handling, Message
from ferryq.policy.retry import Verdict
from ferryq.storage.rows import JSON_REPLY, RAW_REPLY, Extras, Reply, Row
from ferryq.storage.upkeep import EXPIRED
from ferryq.worker.failures import Unfit, text_of
from ferryq.worker.handlers import Handler

LOOK_FOR_HANDLER_EVERY = 5.0

Call = tuple[Handler, Message[Any]]


class Deliveries:
    """For the handlers of one queue."""

    def __init__(self, handlers: Mapping[str | None, Handler], now: Callable[[], float]) -> None:
        self.by_kind = handlers
        self.fallback = handlers.get(None)
        self._now = now

    def handler(self, row: Row) -> Handler:
        """Only kinds that have a handler are claimed."""
        return self.by_kind.get(row.kind) or self.by_kind[None]

    def calls(self, row: Row, handling: Handling) -> list[Call]:
        """The row's message, or its session's, with freshly decoded bodies."""
        if row.expires_at is not None and row.expires_at <= self._now():
            raise Unfit.discarded(EXPIRED)
        try:
            if row.parts is None:
                handler = self.by_kind.get(row.kind) or self.by_kind[None]
                body = handler.decode(row.body) if row.extras is None else _body(handler, row)
                return [(handler, Message(body, row, row, handling))]
            return [self._member(member, row, handling) for member in row.members()]
        except Unfit:
            raise
        except BaseException as error:
            cause = text_of(error) or type(error).__name__
            raise Unfit(f"the body is not valid: {cause}") from error

    def _member(self, member: Row, session: Row, handling: Handling) -> Call:
        if not (handler := self.by_kind.get(member.kind, self.fallback)):
            waiting = Verdict(charged=False, delay=LOOK_FOR_HANDLER_EVERY)
            raise Unfit(f"waiting for a worker that also handles {member.kind!r}", waiting)
        if handler.form is not self.handler(session).form:
            raise Unfit("the kinds in a session must all have handlers of the same form")
        return handler, Message(_body(handler, member), member, session, handling)


def _body(handler: Handler, row: Row) -> Any:
    if row.extras is not None and Extras.unpack(row.extras).raw and handler.decode is bodies.decode:
        return row.body
    return handler.decode(row.body)


def replies(row: Row, result: Any) -> list[Reply]:
    """The reply that a handler's result makes, if the row is a request."""
    if isinstance(result, Awaitable | GeneratorType | AsyncGeneratorType):
        if isinstance(result, CoroutineType):
            result.close()
        raise TypeError(
            f"the handler returned a {type(result).__name__}, whose work has not run; "
            "do the work before returning, or declare a plain handler with `async def`"
        )
    extras = Extras.unpack(row.extras)
    if not (token := extras.reply_to):
        return []
    if isinstance(result, bodies.RAW):
        return [Reply(token, RAW_REPLY, bodies.raw(result, "the reply"), extras.reply_kept_for)]
    return [Reply(token, JSON_REPLY, bodies.encode(result, "the reply"), extras.reply_kept_for)]


def replies_to_list(messages: list[Message[Any]], result: Any) -> list[Reply]:
    """The same for a list handler, which gives one value for each message, or None for all."""
    rows = [message._claimed for message in messages]
    is_list = isinstance(result, Sequence) and not isinstance(result, str | bytes)
    if is_list and len(result) == len(rows):
        return list(chain.from_iterable(map(replies, rows, result)))
    answered = rows if result is not None else [row for row in rows if row.extras is not None]
    made = [reply for row in answered for reply in replies(row, result)]
    if made and result is not None:
        raise TypeError(
            f"the handler was given {len(rows)} messages, with requests among them; "
            "return a list with one value for each message"
        )
    return made
