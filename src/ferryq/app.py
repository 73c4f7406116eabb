"""An app: one database, and the queues, topics, pools and timers declared on it."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from ferryq import config as settings
from ferryq import limits, planning
from ferryq.config import ConfigFile, Options
from ferryq.durations import Duration
from ferryq.errors import ConfigError
from ferryq.hooks import Hooks
from ferryq.policy.priority import Priority, level
from ferryq.queue import Decorator, Function, Queue, QueueOptions
from ferryq.storage import open_database
from ferryq.storage.database import atomically, lending
from ferryq.storage.declarations import Declared
from ferryq.storage.link import Terms
from ferryq.storage.store import Store
from ferryq.topic import Topic
from ferryq.worker.plans import Timer, WorkerPlan

if TYPE_CHECKING:
    from ferryq.brokers import ServiceBus
    from ferryq.request import ReplyListener
    from ferryq.running import Worker
    from ferryq.worker.meter import Report

Location = str | os.PathLike[str]
Concurrency = int | tuple[int, int]

DEFAULT_GRACE = 8.0  # within the ten seconds that containers are usually given


class App:
    """Connects on first use, and is safe across threads and `fork`."""

    def __init__(
        self,
        database: Location | None = None,
        *,
        broker: "str | ServiceBus | None" = None,
        config: Location | None = None,
        listen_url: str | None = None,
    ) -> None:
        self.queues: dict[str, Queue] = {}
        self.topics: dict[str, Topic] = {}
        self.hooks = Hooks()
        self._pools: dict[str, Options] = {}
        self._database, self.given_broker, self._listen_url = database, broker, listen_url
        self._directory = Path.cwd()
        config = config or os.environ.get("FERRYQ_CONFIG")
        self.config_path = Path(config).absolute() if config else None
        self._declared: dict[str, Options] = {}
        self._declared_for_scratch: dict[str, Options] = {}
        self._store: Store | None = None
        self._lock = threading.RLock()

    # Declaring

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """The queue with this name. Options that are left out stay as they are."""
        name = limits.checked_name(name, "a queue's name", ConfigError)
        return self.declare(name, settings.checked(options, settings.QUEUE))

    def topic(
        self,
        name: str,
        *,
        unmatched: Literal["dead_letter", "drop"] | None = None,
        levels: Mapping[str, Priority] | None = None,
    ) -> Topic:
        """The topic with this name. By default what matches nothing is kept as a dead letter."""
        name = limits.checked_name(name, "a topic's name", ConfigError)
        if name in self.queues:
            raise ConfigError(f"{name!r} is already a queue; give the topic another name")
        options = settings.checked({"unmatched": unmatched, "levels": levels}, settings.TOPIC)
        self._remember(name, options | {"is_topic": True})
        return self.topics.setdefault(name, Topic(self, name))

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
        """Slots that serve only these queues: the earlier first, unless `weights` shares them."""
        options = {"queues": queues, "priorities": priorities, "weights": weights, "hours": hours}
        self._pools[limits.checked_name(name, "a pool's name", ConfigError)] = settings.checked(
            options | {"concurrency": concurrency}, settings.POOL
        )

    def timer(
        self, cron: str, *, tz: str = "UTC", priority: Priority = 0, name: str | None = None
    ) -> Decorator:
        """Handle `(message, tx)` once for each tick, however many workers run."""
        from ferryq.policy.ticks import Schedule

        schedule, tick_priority = Schedule(cron, tz), level(priority)

        def register(function: Function) -> Function:
            queue = self.queue(f"timer:{name or function.__name__}")
            if queue.timer:
                raise ConfigError(f"there is already a {queue.name!r}; give this one a name=")
            queue.transacted(batch=1)(function)
            queue.timer = Timer(schedule, f"{queue.name} {cron} {tz}", tick_priority)
            return function

        return register

    def declare(self, name: str, options: Options) -> Queue:
        """Behind `queue` and `Topic.subscription`, once they have checked the options."""
        if name in self.topics:
            raise ConfigError(f"{name!r} is already a topic; give the queue another name")
        queue = self.queues.get(name) or self.queues.setdefault(name, Queue(self, name))
        if options:
            queue.options |= options
            self._remember(name, options)
        return queue

    def forget(self, name: str) -> None:
        """After a queue or topic has been removed from the database."""
        with self._lock:
            for known in (self.queues, self.topics, self._declared, self._declared_for_scratch):
                known.pop(name, None)

    def _remember(self, name: str, options: Options) -> None:
        """Keep what other processes need, to be stored when the app is next used."""
        with self._lock:
            self._declared[name] = self._declared.get(name, {}) | options
            if self._store:
                self._store.catalog.declare(name, self._to_store(name, options))

    def _to_store(self, name: str, options: Options) -> Options:
        options = options | self.config.queues.get(name, {})
        return {field: options[field] for field in Declared.__struct_fields__ if field in options}

    # Using

    @contextmanager
    def transaction(self, *, isolation: str | None = None) -> Iterator[Any]:
        """Yield the driver's connection, and commit on leaving. Sends made inside join it."""
        terms = Terms(lent=True, **settings.checked({"isolation": isolation}, settings.BATCHING))
        nested = self.store.database.current()
        with (
            self.store.reading() as link,
            atomically(link, terms),
            nullcontext() if nested else lending(link),
            nullcontext() if nested else link.naming_outages(),
        ):
            yield link.connection
        self.store.committed()

    def drain(self, concurrency: int = 1) -> "Report":
        """Handle messages until none is ready."""
        from ferryq.running import Worker

        return Worker(self.drain_plan(concurrency), self.store).run_within_program()

    def worker(
        self,
        pools: Iterable[str] | None = None,
        concurrency: Concurrency | None = None,
        *,
        grace: Duration | None = None,
    ) -> "Worker":
        """Runs these pools, or all. `concurrency` sizes the default pool, which has 16 slots."""
        from ferryq.running import Worker

        options = settings.checked({"concurrency": concurrency, "grace": grace}, settings.WORKER)
        return Worker(self.plan(pools, options | self.config.worker), self.store)

    def provision(self) -> list[str]:
        """Create on the broker what the app declares, and name its entities. Safe to repeat."""
        from ferryq.brokers.store import BrokerStore

        if not isinstance(store := self.store, BrokerStore):
            raise ConfigError(
                "no broker is set, and a database needs no provisioning: pass broker= to App, "
                "set FERRYQ_BROKER, or put `broker = ...` in ferryq.toml"
            )
        layouts = store.provision([*self.queues, *self.topics])
        return [lane.entity for layout in layouts for lane in layout.lanes()]

    def close(self) -> None:
        """Close idle connections. The next use opens new ones."""
        if self._store:
            self._store.close()

    # For workers, the command line and integrations

    def plan(self, pools: Iterable[str] | None, options: Options) -> WorkerPlan:
        planning.check_names(self.config, self.queues)
        queues = self.hooks.wrapped(planning.queue_plans(self.queues, self.config))
        default = {"concurrency": options["concurrency"]} if "concurrency" in options else {}
        declared = self._pools | {
            planning.DEFAULT_POOL: default | self._pools.get(planning.DEFAULT_POOL, {})
        }
        plans = planning.pool_plans(declared, self.config, known=self.queues, handled=queues)
        names = [pools] if isinstance(pools, str) else list(pools or plans)
        for name in set(names) - plans.keys():
            raise settings.unknown("pool", name, plans)
        chosen = [plans[name] for name in dict.fromkeys(names)]
        served = {queue: queues[queue] for pool in chosen for queue in pool.priorities}
        return WorkerPlan(served, chosen, options.get("grace", DEFAULT_GRACE))

    def command_plan(self, pools: list[str] | None, flags: Options, *, drains: bool) -> WorkerPlan:
        plan = replace(self.plan(pools, self.config.worker | flags), drains=drains)
        return planning.with_slots(plan, flags.get("concurrency"), every_pool=bool(pools))

    def drain_plan(self, concurrency: int) -> WorkerPlan:
        most = settings.bounds(concurrency, "concurrency").most
        plan = self.plan(None, self.config.worker)
        return planning.for_drain(plan, most)

    @cached_property
    def config(self) -> ConfigFile:
        default = self._directory / settings.FILE_NAME
        path = self.config_path or (default if default.exists() else None)
        return ConfigFile.read(path) if path else ConfigFile()

    @property
    def store(self) -> Store:
        return self._store or self.use(None)

    def use(self, database: Location | None) -> Store:
        """Open the app's own database or, in its place, this one."""
        with self._lock:
            store = self._store if self._store and not database else self._open(database)
            if store is not self._store:
                self.swap(store)
            return store

    def swap(self, store: Store | None) -> Store | None:
        """Use this store or, given None, the app's own when next needed. Gives the one before."""
        with self._lock:
            if store:
                for name in {**self.config.queues, **self._declared}:
                    store.catalog.declare(name, self._to_store(name, self._declared.get(name, {})))
            before, self._store = self._store, store
            vars(self).pop("replies", None)
            return before

    @contextmanager
    def on_scratch(self, store: Store) -> Iterator[None]:
        """Use this store for a while. What is declared meanwhile never reaches the app's own."""
        with self._lock:
            own, earlier = self._declared, self._declared_for_scratch
            self._declared = {it: earlier.get(it, {}) | own.get(it, {}) for it in earlier | own}
            before = self.swap(store)
        try:
            yield
        finally:
            with self._lock:
                self._declared_for_scratch, self._declared = self._declared, own
                self.swap(before)

    def _open(self, override: Location | None) -> Store:
        file = self.config
        given = override or self._database or os.environ.get("FERRYQ_DATABASE")
        if not (location := given or file.database):
            raise ConfigError(
                "no database is set: pass a path or URL to App or to --database, "
                "set FERRYQ_DATABASE, or put `database = ...` in ferryq.toml"
            )
        directory = self._directory if given else file.directory
        database = open_database(location, self._listen_url or file.listen_url, directory)
        if not (broker := self.given_broker or os.environ.get("FERRYQ_BROKER") or file.broker):
            return Store(database)
        from ferryq.brokers import open_broker
        from ferryq.brokers.store import BrokerStore

        return BrokerStore(database, open_broker(broker))

    @cached_property
    def replies(self) -> "ReplyListener":
        from ferryq.request import ReplyListener

        return ReplyListener(self.store.database)
