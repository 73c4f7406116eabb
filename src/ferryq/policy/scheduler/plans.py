"""What the scheduler is told about a worker's pools and queues."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ferryq.model.rows import Row
from ferryq.model.settings import Bounds
from ferryq.policy.batching import Rules
from ferryq.policy.scheduler.lists import RulesOf

if TYPE_CHECKING:
    from ferryq.model.hours import Hours


@dataclass(frozen=True)
class PoolPlan:
    """A number of slots, and the queues and priorities that they serve."""

    name: str
    priorities: Mapping[str, frozenset[int]]
    """The priorities that it serves of each of its queues, in the queues' order."""
    concurrency: Bounds
    strict: bool = False
    """Whether an earlier queue goes before a later one, whatever their messages' priorities."""
    band_weights: Mapping[str, float] | None = None
    queue_weights: Mapping[str, float] | None = None
    hours: "Hours | None" = None


@dataclass(frozen=True)
class QueueTraits:
    """What matters about a queue and its handlers when choosing what runs next."""

    name: str
    rules: Rules | None = None
    """The rules of its batches, if it has a transacted handler."""
    has_plain: bool = True
    """Whether it has a handler that runs outside any transaction."""
    is_transacted: Callable[[Row], bool] = lambda _: False
    aging: float | None = None
    targets: Mapping[str, float] = field(default_factory=dict)
    rate_limited: bool = False
    """Whether each message needs a permit of the queue's rate limit before it is claimed."""
    rate_counts_calls: bool = False
    """Whether instead each call of a handler needs one before it starts."""
    longest_list: int = 0
    """The most messages that a call is given outside a transaction, if a handler takes lists."""
    list_rules: RulesOf = lambda _: None
    claims_with_commits: bool = False
    """Whether a batch's commit can take the next claim along."""
    limited: bool = False
    """Whether it has limits across workers, beyond a rate for the whole queue."""
