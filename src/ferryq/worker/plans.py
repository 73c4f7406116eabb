"""What a worker is to serve: its queues, its pools and when it stops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from ferryq.config import Bounds
from ferryq.policy.retry import Retries
from ferryq.policy.throttle import Rate
from ferryq.worker.handlers import Handler

if TYPE_CHECKING:
    from ferryq.policy.hours import Hours
    from ferryq.policy.ticks import Schedule

DEFAULT_LEASE = 15.0


@dataclass(frozen=True)
class Timer:
    schedule: "Schedule"
    identity: str
    priority: int


@dataclass(frozen=True)
class QueuePlan:
    name: str
    handlers: Mapping[str | None, Handler]
    retries: Retries
    lease: float
    aging: float | None = None
    targets: Mapping[str, float] = field(default_factory=dict)
    rate: Rate | None = None
    timer: Timer | None = None

    @cached_property
    def kinds(self) -> list[str] | None:
        """Those that it has handlers for, or None for all."""
        return None if None in self.handlers else [*filter(None, self.handlers)]


@dataclass(frozen=True)
class PoolPlan:
    name: str
    priorities: Mapping[str, frozenset[int]]
    """The levels that it serves of each of its queues, in the queues' order."""
    concurrency: Bounds
    strict: bool = False
    band_weights: Mapping[str, float] | None = None
    queue_weights: Mapping[str, float] | None = None
    hours: "Hours | None" = None


@dataclass(frozen=True)
class WorkerPlan:
    queues: Mapping[str, QueuePlan]
    pools: list[PoolPlan]
    grace: float
    drains: bool = False
    """Whether it stops once nothing is ready."""
    most_slots: int | None = None
    """A cap on all pools together."""
    on_error: Callable[[BaseException], None] | None = None
    """Told of each exception that is charged to a message."""
