"""From what an app declares, and what its settings file says, to a worker's plan."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ferryq.config import Bounds, ConfigFile, Options, unknown
from ferryq.errors import ConfigError
from ferryq.policy import priority
from ferryq.policy.retry import Retries
from ferryq.queue import Queue
from ferryq.worker.plans import DEFAULT_LEASE, PoolPlan, QueuePlan, WorkerPlan

DEFAULT_POOL = "default"
DEFAULT_CONCURRENCY = Bounds(16, 16)


def queue_plans(queues: Mapping[str, Queue], file: ConfigFile) -> dict[str, QueuePlan]:
    """For the queues that have handlers."""
    plans = {}
    for name, queue in queues.items():
        overrides = file.queues.get(name, {})
        options = queue.options | overrides
        if queue.registrations:
            plans[name] = QueuePlan(
                name,
                {kind: it.handler(overrides) for kind, it in queue.registrations.items()},
                Retries(options.get("attempts", 25), options.get("retry_delay", 1.0)),
                lease=options.get("lease", DEFAULT_LEASE),
                aging=options.get("aging"),
                targets=options.get("targets", {}),
                rate=options.get("rate"),
                timer=queue.timer,
            )
    return plans


def check_names(file: ConfigFile, known: Collection[str]) -> None:
    """One file may serve several apps, so only a near miss is taken for a mistake."""
    from difflib import get_close_matches

    unset = [name.lower() for name in known if name not in file.queues]
    for name in file.queues.keys() - set(known):
        if get_close_matches(name.lower(), unset, cutoff=0.8):
            raise unknown("queue in the settings file:", name, known)


def pool_plans(
    declared: Mapping[str, Options],
    file: ConfigFile,
    *,
    known: Collection[str],
    handled: Collection[str],
) -> dict[str, PoolPlan]:
    """The declared pools, and a default one for whatever they leave uncovered."""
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


def with_slots(plan: WorkerPlan, slots: Bounds | None, *, every_pool: bool) -> WorkerPlan:
    """A --concurrency flag, which beats the file, sizes the default pool or each chosen one."""
    pools = [
        replace(pool, concurrency=slots)
        if slots and (every_pool or pool.name == DEFAULT_POOL)
        else pool
        for pool in plan.pools
    ]
    return replace(plan, pools=pools)


def for_drain(plan: WorkerPlan, most: int) -> WorkerPlan:
    """At most so many slots in all, and in a declared pool no more than its own maximum."""
    pools = []
    for pool in plan.pools:
        size = most if pool.name == DEFAULT_POOL else min(most, pool.concurrency.most)
        pools.append(replace(pool, concurrency=Bounds(size, size)))
    return replace(plan, pools=pools, drains=True, most_slots=most if pools[1:] else None)


def _pool_plan(
    name: str, options: Options, known: Collection[str], handled: Collection[str]
) -> PoolPlan:
    queues, weights = options["queues"], options.get("weights", {})
    for queue in queues:
        if queue not in known:
            raise unknown(f"queue in pool {name!r}:", queue, known)
    by_queue = len(queues) > 1 and weights.keys() <= set(queues)
    by_band = {} if by_queue else {key.lower(): weight for key, weight in weights.items()}
    for key in by_band.keys() - priority.BANDS.keys():
        if key in map(str.lower, queues):
            raise ConfigError(f"pool {name!r} can weigh priorities, or several queues, not a mix")
        raise unknown(f"weight in pool {name!r}:", key, [*priority.BANDS, *queues])
    return PoolPlan(
        name,
        {queue: options.get("priorities", priority.ALL) for queue in queues if queue in handled},
        options.get("concurrency", DEFAULT_CONCURRENCY),
        strict=len(queues) > 1 and not by_band,
        band_weights=by_band,
        queue_weights=weights if by_queue else None,
        hours=options.get("hours"),
    )
