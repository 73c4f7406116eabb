"""OpenTelemetry spans that link a send to its handling, and that to its batch.

A span holds no body, no property and no error's text, which often quotes the body.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from ferryq import App, Message, Retry
from ferryq.errors import needing_extra
from ferryq.storage.rows import Draft, Extras, with_extras
from ferryq.worker.handlers import Around, Form, Handler, Scope, ScopeMaker

with needing_extra("otel"):
    from opentelemetry import propagate, trace
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider

T = TypeVar("T")

_batch: ContextVar[Span | None] = ContextVar("ferryq_batch_span", default=None)


def instrument(app: App, tracer_provider: TracerProvider | None = None) -> None:
    """Trace the app's sends, and the workers that it starts from now on."""
    if app.hooks.tracer is None:
        tracing = Tracing(trace.get_tracer("ferryq", tracer_provider=tracer_provider))
        app.hooks.tracer = tracing
        app.hooks.wrappers.append(tracing.wrap)


class Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        # A batch shares a scope among the handlers that name the same maker.
        self._scope_maker = cache(lambda name, inner: partial(BatchScope, tracer, name, inner))

    def send(self, name: str, draft: Draft, write: Callable[[Draft], str]) -> str:
        with self._span("send", name, SpanKind.PRODUCER) as span:
            id = write(with_extras(draft, trace=_carrier()))
            span.set_attribute("messaging.message.id", id)
            return id

    def send_many(
        self, name: str, drafts: Iterable[Draft], write: Callable[[Iterable[Draft]], T]
    ) -> T:
        with self._span("send", name, SpanKind.PRODUCER):
            carrier = _carrier()
            return write(with_extras(draft, trace=carrier) for draft in drafts)

    def wrap(self, name: str, handler: Handler) -> Handler:
        function = handler.function
        handling = self._handling_many if handler.form is Form.TRANSACTED_MANY else self._handling

        def traced(message: Message[Any]) -> Any:
            with self._handling(name, message):
                return function(message)

        def traced_in_batch(given: Any, scope: Scope) -> Any:
            with handling(name, given):
                result = function(given, scope.tx)
                scope.flush()
                return result

        async def traced_async(message: Message[Any]) -> Any:
            with self._handling(name, message):
                return await function(message)

        if handler.rules:
            scope = self._scope_maker(name, handler.scope)
            return replace(handler, function=traced_in_batch, scope=scope)
        return replace(handler, function=traced_async if handler.form is Form.ASYNC else traced)

    @contextmanager
    def _handling(self, name: str, message: Message[Any]) -> Iterator[None]:
        sent = _sent_in(message)
        with self._span("process", name, SpanKind.CONSUMER, sent, _links([sent])) as span:
            span.set_attribute("messaging.message.id", message.id)
            span.set_attribute("ferryq.priority", message.priority)
            span.set_attribute("ferryq.attempt", message.attempt)
            _join_batch(span, message)
            yield

    @contextmanager
    def _handling_many(self, name: str, messages: list[Message[Any]]) -> Iterator[None]:
        links = _links(map(_sent_in, messages))
        with self._span("process", name, SpanKind.CONSUMER, Context(), links) as span:
            span.set_attribute("messaging.batch.message_count", len(messages))
            _join_batch(span, messages[0])
            yield

    @contextmanager
    def _span(
        self,
        operation: str,
        name: str,
        kind: SpanKind,
        parent: Context | None = None,
        links: list[Link] | None = None,
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            f"{operation} {name}",
            parent,
            kind,
            _attributes(operation, name),
            links,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Retry:
                raise
            except BaseException as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(StatusCode.ERROR)
                raise


class BatchScope:
    """A span for the batch's transaction."""

    def __init__(
        self, tracer: trace.Tracer, name: str, inner: ScopeMaker | None, connection: Any
    ) -> None:
        self.tx = Around(inner, connection)
        """The handler's own scope, which `traced_in_batch` opens and flushes."""
        self._span = None
        if _batch.get() is None:
            self._span = tracer.start_span(
                f"batch {name}", Context(), attributes=_attributes("batch", name)
            )
            _batch.set(self._span)

    def flush(self) -> None:
        """Done inside the message's span, where a failure must show."""

    def close(self, committed: bool) -> None:
        if self._span:
            _batch.set(None)
            self._span.set_attribute("ferryq.committed", committed)
            self._span.end()
        self.tx.close(committed)


def _attributes(operation: str, name: str) -> dict[str, str]:
    return {
        "messaging.system": "ferryq",
        "messaging.operation.name": operation,
        "messaging.destination.name": name,
    }


def _carrier() -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier


def _sent_in(message: Message[Any]) -> Context:
    return propagate.extract(Extras.unpack(message._claimed.extras).trace, Context())


def _links(contexts: Iterable[Context]) -> list[Link]:
    spans = (trace.get_current_span(context).get_span_context() for context in contexts)
    return [Link(span) for span in {it.span_id: it for it in spans if it.is_valid}.values()]


def _join_batch(span: Span, message: Message[Any]) -> None:
    if message.batch_id and (batch := _batch.get()):
        span.add_link(batch.get_span_context())
        batch.add_link(span.get_span_context())
        for each in (span, batch):
            each.set_attribute("ferryq.batch.id", message.batch_id)
