"""A queue: its handlers, and an operator's controls."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, Unpack, cast

from ferryq.errors import ConfigError
from ferryq.job import Job
from ferryq.model import limits, settings
from ferryq.model.durations import Duration, seconds
from ferryq.model.generics import Body
from ferryq.model.outgoing import SendOptions
from ferryq.model.priority import ALL, Priority, level, levels
from ferryq.model.schedules import Schedule
from ferryq.model.settings import HandlerOptions, ListOptions, PlainOptions
from ferryq.runtime import dead_hooks, scheduling
from ferryq.runtime.annotations import names_at_decorator
from ferryq.runtime.decorators import (
    ListDecorator,
    PlainDecorator,
    TransactedDecorator,
    TransactedListDecorator,
)
from ferryq.runtime.destination import Destination
from ferryq.runtime.inspection import checked_id
from ferryq.runtime.registration import OPTIONS, Registration
from ferryq.runtime.task_signature import TaskSignature
from ferryq.storage import dead_reports
from ferryq.task import Task, TaskDecorator, TransactedTaskDecorator
from ferryq.worker.handlers import Form

Function = TypeVar("Function", bound=Callable[..., Any])


class Decorator(Protocol):
    """Registers a function, and returns it unchanged."""

    def __call__(self, function: Function, /) -> Function: ...


class Queue(Destination[Body]):
    """A named queue. Get one from `App.queue` or `Topic.subscription`."""

    def transacted(
        self, kind: str | None = None, **options: Unpack[HandlerOptions]
    ) -> TransactedDecorator[Body]:
        """Decorate a handler of `(message, tx)`, whose writes through `tx` happen exactly once.

        They commit together with the message's acknowledgement, in a transaction that many
        messages share. `kind=None` takes the kinds that have no handler of their own. An
        `async def` handler's `tx` is asynchronous.
        """
        return self._registering(kind, Form.TRANSACTED, options)

    def transacted_many(
        self, kind: str | None = None, **options: Unpack[HandlerOptions]
    ) -> TransactedListDecorator[Body]:
        """Decorate a handler of `(messages, tx)`: as `transacted`, but given a batch as a list."""
        return self._registering(kind, Form.TRANSACTED_MANY, {"on_abort": "isolate", **options})

    def handler(
        self, kind: str | None = None, **options: Unpack[PlainOptions]
    ) -> PlainDecorator[Body]:
        """Decorate a `def` or `async def` handler of `(message)`, which runs at least once.

        It has no transaction, so it suits mail, HTTP and long work.
        """
        return self._registering(kind, Form.PLAIN, options)

    def handler_many(
        self, kind: str | None = None, **options: Unpack[ListOptions]
    ) -> ListDecorator[Body]:
        """Decorate a handler of `(messages)`: as `handler`, but given up to `batch` as a list.

        A call that raises has finished none of them. To fail only some, it returns a list with a
        value for each message, and an exception in the place of each that failed.
        """
        return self._registering(kind, Form.PLAIN_MANY, options)

    def task(
        self,
        name: str | None = None,
        *,
        keep_results: Duration | None = None,
        **options: Unpack[PlainOptions],
    ) -> TaskDecorator:
        """Decorate a `def` or `async def` function, so that calls of it can be enqueued.

        It runs as a plain handler, at least once. `name` is the kind of its messages, by default
        the function's name. `keep_results` overrides the queue's.
        """
        return cast(TaskDecorator, self._making_task(name, Form.PLAIN, options, keep_results))

    def transacted_task(
        self,
        name: str | None = None,
        *,
        keep_results: Duration | None = None,
        **options: Unpack[HandlerOptions],
    ) -> TransactedTaskDecorator:
        """Decorate a task that takes `tx` first, whose writes through it happen exactly once.

        Its calls share transactions, as the messages of a `transacted` handler do.
        """
        decorator = self._making_task(name, Form.TRANSACTED, options, keep_results)
        return cast(TransactedTaskDecorator, decorator)

    def _making_task(
        self, name: str | None, form: Form, options: Mapping[str, Any], keep: Duration | None
    ) -> Callable[[Any], Any]:
        name, checked = _checked_kind(name), settings.checked(options, OPTIONS[form])
        keep_results = None if keep is None else seconds(keep, "keep_results")

        def make(function: Callable[..., Any]) -> Task[..., Any]:
            if not (kind := name or _checked_kind(getattr(function, "__name__", None))):
                raise ConfigError(f'{function!r} has no name; give one, as in @queue.task("name")')
            signature = TaskSignature(function, form is Form.TRANSACTED, names_at_decorator())
            self._register(kind, Registration(signature.as_handler(), form, checked, signature))
            return Task(self.app.runtime, self.name, kind, function, signature, keep_results)

        return make

    def _registering(
        self, kind: str | None, form: Form, options: Mapping[str, Any]
    ) -> Callable[[Any], Any]:
        kind, checked = _checked_kind(kind), settings.checked(options, OPTIONS[form])

        def register(function: Function) -> Function:
            self._register(kind, Registration(function, form, checked))
            return function

        return register

    def _register(self, kind: str | None, registration: Registration) -> None:
        registrations = self.app.runtime.declare_queue(self.name, {}).registrations
        if kind in registrations:
            raise ConfigError(
                f"{self.name!r} already has a handler for kind={kind!r}; give each its own kind"
            )
        registrations[kind] = registration

    def on_dead(self, function: Function) -> Function:
        """Decorate a `def` or `async def` function that is given each dead letter, as a `Letter`.

        A worker calls it at least once for each, however the message died and even after a crash.
        """
        handler, runtime = dead_hooks.handler_for(function), self.app.runtime
        reports = runtime.declare_queue(dead_reports.queue_for(self.name), {})
        if reports.registrations:
            raise ConfigError(f"{self.name!r} already has an on_dead; call both from one function")
        reports.registrations[None] = Registration(handler, Form.PLAIN, {})
        runtime.declare_queue(self.name, {"on_dead": True})
        return function

    def remove_on_dead(self) -> None:
        """Stop keeping dead letters for an `on_dead` that no code has any longer."""
        reports = dead_reports.queue_for(self.name)
        self.app.runtime.declare_queue(self.name, {"on_dead": False})
        self.app.runtime.forget(reports)
        self.app.store.queue(reports).erase()

    def job(self, id: str) -> Job[Any] | None:
        """Return the job with this id, or None if neither its message nor its outcome is stored.

        Text that could be no message's id gives None too, so an id may come straight from a URL.
        """
        if isinstance(id, str) and not limits.is_name(id):
            return None
        known = self._stored.job(checked_id(id))
        return Job(self.app.runtime.replies, self.name, id) if known else None

    def schedule(
        self,
        name: str,
        when: Duration,
        body: Body,
        *,
        tz: str = "UTC",
        tx: Any = None,
        **options: Unpack[SendOptions],
    ) -> None:
        """Send `body` at each tick of a cron line or an interval, in place of any earlier `name`.

        The schedule is stored as a send would be, in the same transaction. No tick is sent while
        the last is unfinished. If `when` and `tz` are as before, the next tick stays where it was.
        """
        scheduling.check_options(options)
        scheduling.schedule(
            self.app.runtime, self.name, name, when, tz, self._draft(body, options), tx
        )

    def unschedule(self, name: str, *, tx: Any = None) -> bool:
        """Remove a schedule, and return whether there was one. A tick that was sent still runs."""
        return scheduling.unschedule(self.app.runtime, self.name, name, tx)

    def schedules(self) -> list[Schedule]:
        """List the queue's schedules by name, each with the time of its next tick."""
        return [*map(Schedule.of, self._stored.schedules())]

    def cancel(self, id: str, *, running: bool = False) -> bool:
        """Remove a waiting message or, with `running`, also stop one that a worker has claimed.

        Return whether there was such a message.
        """
        return self._stored.cancel(checked_id(id), running=running)

    def reprioritize(self, id: str, priority: Priority) -> bool:
        """Change a waiting message's priority. Return False if it is claimed, dead or gone."""
        return self._stored.reprioritize(checked_id(id), level(priority))

    def pause(self, priority: Priority | None = None) -> None:
        """Stop every worker from starting the queue's messages, or those of one band or level."""
        self._stored.pause(ALL if priority is None else levels(priority))

    def resume(self, priority: Priority | None = None) -> None:
        """Let workers start the queue's messages again, or those of one band or level."""
        self._stored.resume(ALL if priority is None else levels(priority))


def _checked_kind(kind: str | None) -> str | None:
    if callable(kind):
        raise ConfigError("call the decorator, as in @queue.handler() or @queue.task()")
    return None if kind is None else limits.checked_name(kind, "kind", ConfigError)
