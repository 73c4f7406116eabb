"""How queues and workers are doing, as `ferryq.insight` describes it."""

from enum import StrEnum

from msgspec import Struct

from ferryq.model.hours import Hours
from ferryq.model.stats import BlockedKey


class Status(StrEnum):
    """How a priority or a queue is doing. The members are in order from the worst to the best."""

    NO_WORKER = "no worker"
    """It has messages, or a schedule that is due, and no live worker takes them."""
    FAILING = "failing"
    """Most of its latest attempts failed, many wait to retry or, with no target, many died."""
    STUCK = "stuck"
    """It has no target, and a handler has been running for over ten minutes."""
    LATE = "late"
    """Its oldest message is past the target, or under 95% of attempts met it in the last minute."""
    PAUSED = "paused"
    """An operator has paused it."""
    ON_TARGET = "on target"
    """It is meeting its target."""
    NO_TARGET = "no target"
    """It has a worker, and nothing was promised."""
    IDLE = "idle"
    """Nothing is ready, running or retrying, and nothing was handled in the last minute."""

    @property
    def needs_attention(self) -> bool:
        """Whether an operator should look at it."""
        return self in (Status.NO_WORKER, Status.FAILING, Status.STUCK, Status.LATE)


class Reason(StrEnum):
    """Why a priority needs attention. It has the first of these that fits."""

    NO_WORKER = "no worker"
    """No live worker has a pool for it."""
    NO_WORKER_FOR_KIND = "no worker for kind"
    """No live worker has a handler for the kind of a message at its front."""
    OUTSIDE_HOURS = "outside its hours"
    """Every pool that serves it is closed."""
    STUCK = "stuck handler"
    """A handler has run for too long, on its message or in the slots that it needs."""
    BLOCKED_KEY = "blocked key"
    """Its late messages are behind an earlier one with their order key."""
    FAILING = "failing"
    """Its attempts fail, or its messages expire."""
    THROTTLED = "throttled"
    """A limit on its queue holds it back."""
    BACKLOG = "backlog"
    """It has, or lately had, more messages than its workers could handle in time."""


class PriorityView(Struct):
    """One priority of a queue. Times are in seconds, and rates and waits cover the last minute."""

    priority: int
    """The level, from -100 to 100."""
    ready: int
    """The messages that wait only for a worker, or behind their order key."""
    delayed: int
    """The messages that wait for their time or for a retry."""
    running: int
    """The messages that a worker has claimed."""
    dead: int
    """The dead letters."""
    oldest_age: float | None
    """For how long the oldest ready or running message has waited."""
    arrival_rate: float
    """The messages sent each second."""
    handling_rate: float
    """The messages handled each second."""
    retry_rate: float
    """The retries each second."""
    dead_letter_rate: float
    """The new dead letters each second."""
    wait_p50: float | None
    """The median time from ready to handled."""
    wait_p95: float | None
    """The 95th percentile of that time."""
    wait_p99: float | None
    """The 99th percentile of that time."""
    target: float | None
    """The time within which its messages should be handled."""
    attainment: float | None
    """The share of attempts that succeeded within the target. An expiry counts as a failed one."""
    paused: bool
    """Whether it is paused."""
    retrying: int
    """Those of the delayed messages that wait for a retry. Only the first thousands are counted."""
    status: Status = Status.IDLE
    """How it is doing."""
    reason: Reason | None = None
    """Why it needs attention, if it does."""
    explanation: str | None = None
    """The reason as a sentence, with its particulars."""


class QueueView(Struct):
    """One queue now. The figures of its batches cover the last minute."""

    name: str
    """The queue's name."""
    status: Status
    """The worst status among its priorities."""
    paused: bool
    """Whether all of its priorities are paused."""
    paused_levels: list[int]
    """The priorities that are paused, whether or not they have messages."""
    is_topic: bool
    """Whether it is a topic, which holds only the dead letters that matched no subscription."""
    ready: int
    """The messages that wait only for a worker, or behind their order key."""
    delayed: int
    """The messages that wait for their time or for a retry."""
    running: int
    """The messages that a worker has claimed."""
    dead: int
    """The dead letters."""
    backlog: int
    """The messages that are running, or ready and not paused."""
    estimated: bool
    """Whether there were too many messages to count, so that the large figures are estimates."""
    workers: int
    """How many live workers serve it."""
    priorities: list[PriorityView]
    """Its priorities, the highest first."""
    commits: int
    """How many batches committed."""
    messages_per_commit: float | None
    """The mean size of those batches."""
    closed: dict[str, int]
    """How many batches committed for each reason."""
    rollbacks: int
    """How many batches rolled back."""
    in_singles: bool
    """Whether a worker is handling one message a transaction, after an abort."""
    blocked_keys: list[BlockedKey]
    """The order keys with the longest lines, if queues were asked for by name."""


class PoolView(Struct):
    """One pool of a live worker."""

    name: str
    """The pool's name."""
    queues: list[str]
    """The queues that it serves."""
    size: int
    """How many slots it has."""
    busy: int
    """The most slots that were lately in use at once."""
    priorities: dict[str, list[int]] = {}
    """The levels that it serves, for each queue of which it serves only some."""
    hours: str | None = None
    """When it works, if not always."""

    def is_open(self, at: float) -> bool:
        """Tell whether this time, in seconds since the epoch, is within the pool's hours."""
        return self.hours is None or Hours(self.hours).is_open(at)

    def serves(self, queue: str, priority: int) -> bool:
        """Tell whether the pool takes this priority of this queue."""
        return queue in self.queues and priority in self.priorities.get(queue, [priority])


class WorkerView(Struct):
    """A worker whose lease is in force."""

    host: str
    """The name of its machine."""
    pid: int
    """The id of its process."""
    pools: list[PoolView]
    """Its pools."""
    started_at: float = 0.0
    """When it started, in seconds since the epoch."""
    kinds: dict[str, list[str]] = {}
    """The kinds that it has handlers for, in each queue of which it takes only some."""
    rates: dict[str, float] = {}
    """The most messages to start each second, for each queue that has a `rate`."""

    @property
    def queues(self) -> set[str]:
        """The queues that any of its pools serves."""
        return {queue for pool in self.pools for queue in pool.queues}


class Overview(Struct):
    """The queues and workers of a database at one time."""

    at: float
    """That time, in seconds since the epoch."""
    queues: list[QueueView]
    """The queues that were asked for."""
    workers: list[WorkerView]
    """The live workers."""
