"""A queue: its handlers, and an operator's controls."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from ferryq import config, limits
from ferryq.destination import Destination, checked_id
from ferryq.durations import Duration
from ferryq.errors import ConfigError
from ferryq.policy.priority import ALL, Priority, level, levels
from ferryq.registration import Registration
from ferryq.storage import declarations, editing
from ferryq.worker.handlers import Form
from ferryq.worker.plans import Timer

if TYPE_CHECKING:
    from ferryq.app import App

Function = TypeVar("Function", bound=Callable[..., Any])


class Decorator(Protocol):
    def __call__(self, function: Function, /) -> Function: ...


class QueueOptions(TypedDict, total=False):
    attempts: int
    retry_delay: Duration
    lease: Duration
    aging: Duration | None
    targets: Mapping[Any, Duration] | None
    rate: str | None
    priority_rules: Mapping[str, Priority] | None
    dedupe_window: Duration
    levels: Mapping[str, Priority]
    receipt_window: Duration


class BatchOptions(TypedDict, total=False):
    batch: int | Literal["auto"]
    timeout: Duration
    concurrent: bool
    isolation: str | None
    on_abort: Literal["singles", "isolate"]


class Queue(Destination):
    def __init__(self, app: "App", name: str) -> None:
        super().__init__(app, name)
        self.options: config.Options = {}
        self.registrations: dict[str | None, Registration] = {}
        self.timer: Timer | None = None

    def transacted(self, kind: str | None = None, **options: Unpack[BatchOptions]) -> Decorator:
        """Handle `(message, tx)`. Writes through `tx` commit with the acknowledgement."""
        return self._registering(kind, Form.TRANSACTED, options)

    def transacted_many(
        self, kind: str | None = None, **options: Unpack[BatchOptions]
    ) -> Decorator:
        """Handle `(messages, tx)`: the same, given the batch as a list."""
        return self._registering(kind, Form.TRANSACTED_MANY, {"on_abort": "isolate", **options})

    def handler(self, kind: str | None = None, *, timeout: Duration | None = None) -> Decorator:
        """Handle `(message)` with `def` or `async def`, in no transaction: at least once."""
        return self._registering(kind, Form.PLAIN, {"timeout": timeout})

    def _registering(self, kind: str | None, form: Form, options: Mapping[str, Any]) -> Decorator:
        if callable(kind):
            raise ConfigError("call the decorator, as in @queue.handler() or @queue.transacted()")
        if kind is not None:
            kind = limits.checked_name(kind, "kind", ConfigError)
        checked = config.checked(options, config.BATCHING)

        def register(function: Function) -> Function:
            if kind in self.registrations:
                raise ConfigError(
                    f"{self.name!r} already has a handler for kind={kind!r}; give each its own kind"
                )
            self.registrations[kind] = Registration.of(function, form, checked)
            return function

        return register

    def cancel(self, id: str) -> bool:
        """Remove a waiting message. False if it is running, dead or gone."""
        self.app.store.require("cancel")
        with self.app.store.writing() as link:
            return editing.cancel(link, self.name, checked_id(id))

    def reprioritize(self, id: str, priority: Priority) -> bool:
        """Change a waiting message's priority. False if it is running, dead or gone."""
        self.app.store.require("reprioritize")
        with self.app.store.writing() as link:
            return editing.reprioritize(link, self.name, checked_id(id), level(priority))

    def pause(self, priority: Priority | None = None) -> None:
        """Stop every worker from starting the queue's messages, or those of one band or level."""
        chosen = ALL if priority is None else levels(priority)
        self._change(lambda declared: replace(declared, paused=declared.paused | chosen))

    def resume(self, priority: Priority | None = None) -> None:
        chosen = ALL if priority is None else levels(priority)
        self._change(lambda declared: replace(declared, paused=declared.paused - chosen))

    def _change(self, change: declarations.Change) -> None:
        with self.app.store.reading() as link:
            declarations.change(link, {self.name: change})
