"""An app: one database, and the queues, topics, pools, timers and middleware declared on it."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from ferryq.errors import ConfigError
from ferryq.group import Group
from ferryq.model import limits, settings
from ferryq.model.durations import Duration
from ferryq.model.generics import Body
from ferryq.model.groups import GroupCounts
from ferryq.model.outgoing import checked_group
from ferryq.model.priority import Priority, level
from ferryq.model.schedules import TIMER_PREFIX
from ferryq.model.settings import HandlerOptions, QueueOptions
from ferryq.policy.ticks import recurrence
from ferryq.queue import Decorator, Function, Queue
from ferryq.runtime import lifespans, planning
from ferryq.runtime.annotations import accepts, is_async, is_generator, name_of
from ferryq.runtime.runtime import Location, Runtime
from ferryq.runtime.wrapping import HandlerMiddleware
from ferryq.storage.store import Store
from ferryq.storage.timers import Timer
from ferryq.topic import Topic

if TYPE_CHECKING:
    from ferryq.brokers import ServiceBus
    from ferryq.worker.meter import Report
    from ferryq.worker.worker import Worker

Concurrency = int | tuple[int, int]


class App:
    """One database, and the queues, topics, pools, timers and middleware declared on it.

    It connects on first use, and is safe across threads and `fork`. What is not given here comes
    from the `FERRYQ_*` environment variables, and then from `ferryq.toml`.

    Args:
        database: The path of a SQLite file, or a `postgresql://` URL.
        broker: An `amqp://` URL, or a Service Bus namespace, if a broker holds the messages.
        config: The settings file, if it is not `ferryq.toml` in the current directory.
        listen_url: A direct URL for notifications, if `database` leads to a pooler.
        max_connections: The most PostgreSQL connections that one process opens, 20 by default.
        password: PostgreSQL's password, or a function that is asked for each new connection.
    """

    def __init__(
        self,
        database: Location | None = None,
        *,
        broker: "str | ServiceBus | None" = None,
        config: Location | None = None,
        listen_url: str | None = None,
        max_connections: int | None = None,
        password: str | Callable[[], str] | None = None,
    ) -> None:
        self.runtime = Runtime(database, broker, config, listen_url, max_connections, password)
        """The app's inner state, for Ferryq's own commands and integrations."""
        self._queues: dict[str, Queue] = {}
        self._topics: dict[str, Topic] = {}

    # Declaring

    @overload
    def queue(self, name: str, *, body: type[Body], **options: Unpack[QueueOptions]) -> Queue[Body]:
        """A class as `body` tells type checkers what the queue takes."""

    @overload
    def queue(self, name: str, *, body: Any = None, **options: Unpack[QueueOptions]) -> Queue[Any]:
        """Any other type, such as a union, is checked only at the send."""

    def queue(self, name: str, *, body: Any = None, **options: Unpack[QueueOptions]) -> Queue[Any]:
        """Return the queue with this name. Options that are left out stay as they are.

        With a type as `body`, each send is checked against it, and handlers are given that type.
        """
        name = limits.checked_name(name, "a queue's name", ConfigError)
        self.runtime.declare_queue(name, settings.checked(options, settings.QUEUE))
        if body is not None:
            self.runtime.declare_body(name, body)
        return self._queue_named(name)

    def topic(
        self,
        name: str,
        *,
        unmatched: Literal["dead_letter", "drop"] | None = None,
        levels: Mapping[str, Priority] | None = None,
    ) -> Topic:
        """Return the topic with this name. By default, what matches nothing is a dead letter."""
        name = limits.checked_name(name, "a topic's name", ConfigError)
        options = settings.checked({"unmatched": unmatched, "levels": levels}, settings.TOPIC)
        self.runtime.declare_topic(name, options)
        return self._topics.setdefault(name, Topic(self, name, self._queue_named))

    def pool(
        self,
        name: str,
        *,
        queues: Sequence[Queue | str],
        priorities: Sequence[Priority] | None = None,
        weights: Mapping[Any, float] | None = None,
        concurrency: Concurrency | None = None,
        hours: str | None = None,
    ) -> None:
        """Declare slots that serve only these queues: the earlier first, or shared by `weights`."""
        name = limits.checked_name(name, "a pool's name", ConfigError)
        options = {"queues": queues, "priorities": priorities, "weights": weights, "hours": hours}
        self.runtime.pools[name] = settings.checked(
            options | {"concurrency": concurrency}, settings.POOL
        )

    def timer(
        self,
        cron: Duration,
        *,
        tz: str = "UTC",
        priority: Priority = 0,
        name: str | None = None,
        **options: Unpack[HandlerOptions],
    ) -> Decorator:
        """Decorate a handler that runs once a tick of a cron line or an interval.

        A handler of `(message, tx)` is transacted, and one of `(message)` holds no transaction.
        `options` are those of such a handler.
        """
        times, tick_priority = recurrence(cron, tz), level(priority)

        def register(function: Function) -> Function:
            queue = self.queue(f"{TIMER_PREFIX}{name or function.__name__}")
            declaration = self.runtime.queues[queue.name]
            if declaration.timer:
                raise ConfigError(f"there is already a {queue.name!r}; give this one a name=")
            is_transacted = accepts(function, "message", "tx")
            given: dict[str, Any] = {"batch": 1, **options} if is_transacted else {**options}
            (queue.transacted if is_transacted else queue.handler)(**given)(function)
            declaration.timer = Timer(queue.name, times, tz, tick_priority, function.__module__)
            return function

        return register

    @property
    def queues(self) -> dict[str, Queue]:
        """The queues and subscriptions that this process has declared, by name."""
        return {name: self._queue_named(name) for name in list(self.runtime.queues)}

    @property
    def topics(self) -> dict[str, Topic]:
        """The topics that this process has declared, by name."""
        return {name: it for name, it in self._topics.items() if name in self.runtime.topics}

    def _queue_named(self, name: str) -> Queue:
        return self._queues.get(name) or self._queues.setdefault(name, Queue(self, name))

    # Middleware

    def on_connect(self, function: Function) -> Function:
        """Call `function` with each new connection, to set up what every transaction needs."""
        self.runtime.middleware.on_connect.append(_called_with("connection", function))
        return function

    def on_send(self, function: Function) -> Function:
        """Call `function` with each `OutgoingMessage`, before it is routed and stored.

        It may change the message's `properties`, or raise to refuse the whole send.
        """
        self.runtime.middleware.on_send.append(_called_with("message", function))
        return function

    def around_send(self, generator: Function) -> Function:
        """Run `generator` around each call that sends. It is given a `Send`, and yields once."""
        if not (inspect.isgeneratorfunction(generator) and accepts(generator, "send")):
            raise ConfigError("around_send needs a generator function that takes (send) and yields")
        self.runtime.middleware.around_send.append(contextmanager(generator))
        return generator

    def around_handler(self, generator: Function, *, async_only: bool = False) -> Function:
        """Run `generator` around each call of a handler, in the workers that start from now on.

        It is given the list of messages in that call and, if it has a second parameter, their
        `Transaction`, which is None for a plain handler. Its `yield` runs the handler, and raises
        what the handler raised. With `async_only` it runs around `async def` handlers alone.
        """
        self.runtime.middleware.around_handler.append(HandlerMiddleware(generator, async_only))
        return generator

    def lifespan(self, generator: Function) -> Function:
        """Run `generator`, plain or async, once in each process that handles messages.

        It runs up to its `yield` before the first message, and to its end when the process's last
        worker has stopped. An async one runs on the event loop of the `async def` handlers.
        """
        self.runtime.middleware.lifespans.append(lifespans.shared(generator))
        return generator

    # Using

    @contextmanager
    def transaction(self, *, isolation: str | None = None) -> Iterator[Any]:
        """Yield the driver's connection, and commit on leaving. Sends made inside join it.

        A nested transaction is a savepoint.
        """
        options = settings.checked({"isolation": isolation}, settings.HANDLER)
        with self.store.transaction(options.get("isolation")) as tx:
            yield tx

    def group(self, id: Group | str | None = None) -> Group:
        """Return a new group or, given an id, the group that has it.

        Use it in a `with` block, whose sends then commit together.
        """
        id = os.urandom(12).hex() if id is None else checked_group(id, "a group's id")
        return Group(self.runtime, id)

    def open_groups(self, limit: int = 100) -> list[GroupCounts]:
        """Count the members of the groups that have not finished, the oldest group first."""
        if type(limit) is not int or not 0 <= limit < 2**62:
            raise ConfigError(f"limit must be a count of groups, not {limit!r:.60}")
        with self.store.monitor() as monitor:
            return monitor.open_groups(limit)

    def drain(self, concurrency: int = 1) -> "Report":
        """Handle messages in that many slots until none is ready, and report what was done."""
        from ferryq.worker.worker import Worker

        plan = planning.drain_plan(self.runtime, concurrency)
        return Worker(plan, self.store).run_within_program()

    def worker(
        self,
        pools: Iterable[str] | None = None,
        concurrency: Concurrency | None = None,
        *,
        grace: Duration | None = None,
    ) -> "Worker":
        """Make a worker for these pools, or for all. Call its `run`, or use it in `with`.

        `concurrency` sizes the default pool, which has 16 slots. `grace` is how long running
        handlers may take to finish once the worker is told to stop.
        """
        from ferryq.worker.worker import Worker

        options = settings.checked({"concurrency": concurrency, "grace": grace}, settings.WORKER)
        plan = planning.worker_plan(self.runtime, pools, options | self.runtime.config.worker)
        return Worker(plan, self.store)

    def provision(self) -> list[str]:
        """Create on the broker what the app declares, and name its entities. Safe to repeat."""
        if not self.store.carrier:
            raise ConfigError(
                "no broker is set, and a database needs no provisioning: pass broker= to App, "
                "set FERRYQ_BROKER, or put `broker = ...` in ferryq.toml"
            )
        return self.store.carrier.provision([*self.queues, *self.topics])

    def close(self) -> None:
        """Close idle connections. The next use opens new ones."""
        self.runtime.close()

    @property
    def store(self) -> Store:
        """Where the app keeps its messages, for Ferryq's own commands and integrations."""
        return self.runtime.store


def _called_with(parameter: str, function: Function) -> Function:
    """Refuse a function whose body would never run when it is called with one argument."""
    if is_async(function) or is_generator(function) or not accepts(function, parameter):
        raise ConfigError(
            f"{name_of(function)} must be a plain `def` that takes ({parameter}), with no `yield`"
        )
    return function
