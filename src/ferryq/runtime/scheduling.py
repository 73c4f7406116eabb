"""Making, removing and listing a queue's schedules, in the right transaction."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ferryq.errors import ConfigError, InvalidMessage
from ferryq.model import limits
from ferryq.model.durations import Duration
from ferryq.model.rows import Draft, with_extras
from ferryq.model.schedules import TIMER_PREFIX, Tick
from ferryq.policy.ticks import recurrence
from ferryq.runtime import adapters, deferred, sending
from ferryq.runtime.runtime import Runtime

REPEATABLE_OPTIONS = ("priority", "kind", "properties", "delay", "ttl", "tenant", "order_key")


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse the options of a send that make sense for only one message."""
    for option, value in options.items():
        if value is not None and option not in REPEATABLE_OPTIONS:
            raise InvalidMessage(
                f"a schedule cannot take {option}=; its ticks can share only "
                f"{', '.join(REPEATABLE_OPTIONS)}"
            )


def schedule(
    runtime: Runtime, queue: str, name: str, when: Duration, tz: str, draft: Draft, tx: Any
) -> None:
    """Store a schedule whose ticks are copies of `draft`, as the app's `on_send` leaves it."""
    name, times, store = _checked(name), recurrence(when, tz), runtime.store
    if queue.startswith(TIMER_PREFIX):
        raise ConfigError(f"{queue!r} is a timer's queue; change its app.timer(...) instead")
    for feature in ("tenant", "order_key"):
        if store.carrier and getattr(draft, feature):
            store.carrier.require(feature)
    # Ticks are not part of the trace in which their schedule was made.
    tick = Tick.of(with_extras(sending.after_on_send(runtime.middleware, queue, draft), trace={}))
    _written(runtime, tx, partial(store.queue(queue).schedule, name, times, tz, tick))


def unschedule(runtime: Runtime, queue: str, name: str, tx: Any) -> bool:
    """Remove a schedule, and tell whether there was one."""
    return bool(
        _written(runtime, tx, partial(runtime.store.queue(queue).unschedule, _checked(name)))
    )


def _checked(name: str) -> str:
    return limits.checked_name(name, "a schedule's name", ConfigError)


def _written(runtime: Runtime, tx: Any, write: Callable[[Any], object]) -> object:
    """Write wherever a send would be written, which may be after a framework's own commit."""
    if tx is None and (defer := deferred.deferral(runtime)):
        defer(partial(write, None))
        return True
    return write(adapters.driver_connection(tx))
