"""A registered handler, and the plans that tell a worker what to serve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from ferryq.bodies import Decode
from ferryq.config import Bounds
from ferryq.policy.batching import Rules
from ferryq.policy.retry import Retries
from ferryq.policy.throttle import Rate

if TYPE_CHECKING:
    from ferryq.policy.hours import Hours
    from ferryq.policy.ticks import Schedule


class Form(Enum):
    TRANSACTED = auto()
    TRANSACTED_MANY = auto()
    PLAIN = auto()
    ASYNC = auto()


class Scope(Protocol):
    """A framework's view of one batch's transaction, such as an ORM session."""

    tx: Any

    def flush(self) -> None:
        """After each call of a handler, so that a failure is charged to the right message."""

    def close(self, committed: bool) -> None:
        """After the transaction has ended, on the thread that ran it."""


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[..., Any]
    form: Form
    decode: Decode
    timeout: float | None = None
    rules: Rules | None = None
    """Set for a transacted handler, and only then."""
    scope: Callable[[Any], Scope] | None = None
    """Given the driver's connection at a batch's start."""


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
