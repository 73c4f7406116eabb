"""From what an app declares, and what its settings file says, to a worker's plan."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ferryq.errors import ConfigError
from ferryq.model import checks, priority
from ferryq.model.places import Limits
from ferryq.model.settings import (
    Bounds,
    Options,
    PoolSettings,
    QueueSettings,
    WorkerSettings,
    unknown,
)
from ferryq.policy.retry import Retries
from ferryq.policy.scheduler.plans import PoolPlan
from ferryq.runtime.async_tx import for_event_loop
from ferryq.runtime.config_file import ConfigFile
from ferryq.runtime.runtime import Runtime
from ferryq.runtime.wrapping import HandlerMiddleware, Transactions, wrapped
from ferryq.storage import dead_reports
from ferryq.worker.plans import QueuePlan, WorkerPlan
from ferryq.worker.sentry import Sentry

DEFAULT_POOL = "default"


def worker_plan(
    runtime: Runtime, pools: Iterable[str] | None = None, options: Options | None = None
) -> WorkerPlan:
    """Plan a worker for these pools, or for all, with these checked worker options."""
    runtime.before_planning()
    options, file = options or {}, runtime.config
    _check_names(file, runtime.queues)
    sentry = Sentry.if_in_use(may_start_later=bool(runtime.middleware.lifespans))
    outermost = [HandlerMiddleware(sentry.around_handler, async_only=False)] if sentry else []
    queues = _queue_plans(runtime, outermost + runtime.middleware.around_handler)
    default = {"concurrency": options["concurrency"]} if "concurrency" in options else {}
    declared = runtime.pools | {DEFAULT_POOL: default | runtime.pools.get(DEFAULT_POOL, {})}
    plans = _pool_plans(declared, file, known=runtime.queues, handled=queues)
    names = [pools] if isinstance(pools, str) else list(pools or plans)
    for name in set(names) - plans.keys():
        raise unknown("pool", name, plans)
    chosen = [plans[name] for name in dict.fromkeys(names)]
    return WorkerPlan(
        {queue: queues[queue] for pool in chosen for queue in pool.priorities},
        chosen,
        WorkerSettings.of(options).grace,
        lifespans=tuple(runtime.middleware.lifespans),
        sentry=sentry,
    )


def command_plan(
    runtime: Runtime, pools: list[str] | None, flags: Options, *, drains: bool
) -> WorkerPlan:
    """Plan a worker for the command line, whose flags beat the settings file.

    `--concurrency` sizes the default pool or, if pools are named, each of them.
    """
    plan = worker_plan(runtime, pools, runtime.config.worker | flags)
    slots = flags.get("concurrency")
    sized = [
        replace(pool, concurrency=slots) if slots and (pools or pool.name == DEFAULT_POOL) else pool
        for pool in plan.pools
    ]
    return replace(plan, pools=sized, drains=drains)


def drain_plan(runtime: Runtime, concurrency: int) -> WorkerPlan:
    """Plan a drain in at most so many slots, and in a declared pool no more than its maximum."""
    most = checks.bounds(concurrency, "concurrency").most
    plan = worker_plan(runtime, None, runtime.config.worker)
    pools = []
    for pool in plan.pools:
        size = most if pool.name == DEFAULT_POOL else min(most, pool.concurrency.most)
        pools.append(replace(pool, concurrency=Bounds(size, size)))
    return replace(plan, pools=pools, drains=True, most_slots=most if pools[1:] else None)


def _queue_plans(runtime: Runtime, middleware: list[HandlerMiddleware]) -> dict[str, QueuePlan]:
    """Plan each queue that has handlers."""
    plans = {}
    transactions = Transactions(lambda: runtime.store)
    for name, queue in runtime.queues.items():
        overrides = runtime.config.queues.get(name, {})
        settings = QueueSettings.of(_inherited(runtime, name) | queue.options | overrides)
        retries = Retries(settings.attempts, settings.retry_delay)
        body = runtime.body_types[name].hint if name in runtime.body_types else Any
        handlers = {
            kind: wrapped(it.handler(retries, overrides, body), middleware, transactions)
            for kind, it in queue.registrations.items()
        }
        if any(handler.has_async_tx for handler in handlers.values()):
            runtime.check_async_tx(name)
            dialect = runtime.store.database.dialect
            handlers = {kind: for_event_loop(it, dialect) for kind, it in handlers.items()}
        if handlers:
            plans[name] = QueuePlan(
                name,
                handlers,
                lease=settings.lease,
                aging=settings.aging,
                targets=settings.targets,
                rate=settings.rate,
                limits=Limits(
                    settings.max_running, settings.max_running_per_tenant, settings.rate_per_tenant
                ),
                timer=queue.timer,
            )
    return plans


def _inherited(runtime: Runtime, name: str) -> Options:
    """Give the options that a queue of reports takes from the queue that they are about."""
    parent = name.removeprefix(dead_reports.PREFIX)
    if parent == name or parent not in runtime.queues:
        return {}
    options = runtime.queues[parent].options | runtime.config.queues.get(parent, {})
    return {option: options[option] for option in ("lease", "retry_delay") if option in options}


def _check_names(file: ConfigFile, known: Collection[str]) -> None:
    """One file may serve several apps, so only a near miss is taken for a mistake."""
    from difflib import get_close_matches

    unset = [name.lower() for name in known if name not in file.queues]
    for name in file.queues.keys() - set(known):
        if get_close_matches(name.lower(), unset, cutoff=0.8):
            raise unknown("queue in the settings file:", name, known)


def _pool_plans(
    declared: Mapping[str, Options],
    file: ConfigFile,
    *,
    known: Collection[str],
    handled: Collection[str],
) -> dict[str, PoolPlan]:
    """Plan the declared pools, and a default one for whatever they leave uncovered."""
    plans = {}
    for name in {**declared, **file.pools}:
        options = declared.get(name, {}) | file.pools.get(name, {})
        if "queues" in options:
            plans[name] = _pool_plan(name, options, known, handled)
        elif name != DEFAULT_POOL:
            advice = unknown("pool", name, declared)
            raise ConfigError(f"{advice} (a new pool must list its queues)")
    uncovered = {}
    for queue in handled:
        covered = (plan.priorities.get(queue, ()) for plan in plans.values())
        if levels := priority.ALL.difference(*covered):
            uncovered[queue] = levels
    if default := plans.get(DEFAULT_POOL):
        served = dict(default.priorities)
        served |= {q: levels | served.get(q, frozenset()) for q, levels in uncovered.items()}
        plans[DEFAULT_POOL] = replace(default, priorities=served)
    elif uncovered:
        options = declared.get(DEFAULT_POOL, {}) | file.pools.get(DEFAULT_POOL, {})
        plan = _pool_plan(DEFAULT_POOL, options | {"queues": list(uncovered)}, known, handled)
        plans[DEFAULT_POOL] = replace(plan, priorities=uncovered, strict=False)
    return plans


def _pool_plan(
    name: str, options: Options, known: Collection[str], handled: Collection[str]
) -> PoolPlan:
    settings = PoolSettings.of(options)
    queues, weights = settings.queues, settings.weights
    for queue in queues:
        if queue not in known:
            raise unknown(f"queue in pool {name!r}:", queue, known)
    by_queue = len(queues) > 1 and weights.keys() <= set(queues)
    by_band = {} if by_queue else {key.lower(): weight for key, weight in weights.items()}
    for key in by_band.keys() - priority.BANDS.keys():
        if key in map(str.lower, queues):
            raise ConfigError(f"pool {name!r} can weigh priorities, or several queues, not a mix")
        raise unknown(f"weight in pool {name!r}:", key, [*priority.BANDS, *queues])
    served = [each for queue in queues for each in (queue, dead_reports.queue_for(queue))]
    return PoolPlan(
        name,
        {queue: settings.priorities for queue in served if queue in handled},
        settings.concurrency,
        strict=len(queues) > 1 and not by_band,
        band_weights=by_band,
        queue_weights=weights if by_queue else None,
        hours=settings.hours,
    )
