"""The batching rules, as one state machine for each queue in a worker process.

A batch is an optimisation: it must leave the database as its messages would one by one. So it
commits whole or not at all, and after a rollback only a message known to be at fault pays. The
numbers are those of the rules in docs/batching.md.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from math import inf
from typing import Generic, TypeVar

from ferryq.model.settings import ISOLATIONS, TRANSACTED_TIMEOUT, HandlerSettings
from ferryq.policy.sizing import FIRST_SIZE, AutoSize, Width

T = TypeVar("T")

CLOSING_TIME = 0.8
SLOW_BATCH = 0.05
CONTENTION_LASTS = 5.0


class Closed(StrEnum):
    """Why a batch committed."""

    FULL = auto()
    SINGLE = auto()
    TIME = auto()
    PLAIN_NEXT = auto()
    NOTHING_READY = auto()
    URGENT = auto()
    WRITER = auto()
    STOPPING = auto()
    CONNECTION_CHANGED = auto()


class Abort(Enum):
    """Why a batch rolled back."""

    ERROR = auto()
    DECLINED = auto()  # Retry or Reject
    NAMED = auto()  # the same, for the messages that it named, which have been set aside
    TIMEOUT = auto()
    CONFLICT = auto()  # a deadlock or a serialization failure
    ALLEGED_CONFLICT = auto()  # the same, but raised by a handler or on another connection
    OUTAGE = auto()
    PIPELINED_WRITE = auto()  # which failed after its handler had gone on


REPEAT_LIMITS = {Abort.OUTAGE: 5, Abort.ALLEGED_CONFLICT: 50}


class Rules(HandlerSettings, frozen=True):
    """The options of transacted handlers, which govern their batches and always have a timeout."""

    timeout: float = TRANSACTED_TIMEOUT

    @classmethod
    def strictest(cls, handlers: Iterable["Rules"]) -> "Rules":
        """Rule 5: handlers that share a transaction keep the rules of every one of them."""
        each = list(handlers) or [cls()]
        sizes = [rules.batch for rules in each if rules.batch != "auto"]
        isolations = [rules.isolation for rules in each if rules.isolation]
        return cls(
            batch=min(sizes) if sizes else "auto",
            timeout=min(rules.timeout for rules in each),
            concurrent=all(rules.concurrent for rules in each),
            pipeline=all(rules.pipeline for rules in each),
            isolation=max(isolations, key=ISOLATIONS.index, default=None),
            on_abort="isolate" if all(r.on_abort == "isolate" for r in each) else "singles",
        )


@dataclass(frozen=True)
class BatchPlan:
    """How a slot is to run its batches."""

    rules: Rules
    size: int
    repeats: float
    """How many batches it may run in a row, before the size must be chosen again."""
    closes_after: float
    """Rule 2: the seconds after which a batch starts no more messages."""
    most_of_lower_band: float
    """Rule 6: more than so many would hold up the commit of the urgent work before them."""
    contended: bool
    single: bool
    pipelined: bool

    def closes_early(
        self, elapsed: float, *, stopping: bool, overtaken: bool, writer_waiting: bool
    ) -> Closed | None:
        """Rules 2 and 6, asked between messages."""
        if stopping:
            return Closed.STOPPING
        if overtaken:
            return Closed.URGENT
        if elapsed >= self.closes_after:
            return Closed.TIME
        return Closed.WRITER if writer_waiting else None

    def closed_at_end(self, held: int, *, plain_next: bool, session_next: bool) -> Closed:
        """Rules 2, 3 and 8: why a batch that ran all that it was given did not hold more."""
        if self.single:
            return Closed.SINGLE
        if held >= self.size or session_next:
            return Closed.FULL
        return Closed.PLAIN_NEXT if plain_next else Closed.NOTHING_READY


@dataclass
class Recovery(Generic[T]):
    """What to do with the messages of a batch that rolled back."""

    at_fault: T | None = None
    replays: list[Sequence[T]] = field(default_factory=list)
    """Batches to run next, in this order."""
    returned: Sequence[T] = ()
    """Messages that go back to the head of the line."""


class Batching:
    """One queue's batch size, and how its commits and rollbacks change that."""

    def __init__(self, rules: Rules, tightest_target: float | None = None) -> None:
        self.rules = rules
        self.singles_left = 0
        self.width = Width()
        self._auto = AutoSize(min(rules.timeout, tightest_target or rules.timeout))
        self._cap: int | None = None
        self._contended_until = self._each = 0.0
        self._last_met: tuple[int, Abort] | None = None
        self._times_met = 0

    @property
    def size(self) -> int:
        return self._auto.size if self.rules.batch == "auto" else self.rules.batch

    @property
    def limit(self) -> int:
        """How many messages the next batch may hold."""
        return 1 if self.singles_left else min(self.size, self._cap or self.size)

    def contended(self, now: float) -> bool:
        """Rule 4: after a conflict, this queue's batches take turns for a while."""
        return now < self._contended_until

    def may_open(self, open_batches: int, now: float) -> bool:
        """Rule 4: whether one more batch is allowed."""
        return not open_batches or (self.rules.concurrent and not self.contended(now))

    def worth_opening(self, waiting: int, open_for: Sequence[float]) -> bool:
        """Rule 4: whether one more batch would help, given how long each has been open."""
        if min(open_for, default=inf) > SLOW_BATCH:
            return True
        is_wanted = waiting >= self.limit or max(open_for) > SLOW_BATCH
        return is_wanted and len(open_for) < self.width.most

    def plan(self, now: float) -> BatchPlan:
        rules, is_auto = self.rules, self.rules.batch == "auto"
        is_changing = is_auto or self._cap is not None or rules.concurrent
        return BatchPlan(
            rules,
            size=self.limit,
            repeats=self.singles_left or (1 if is_changing else inf),
            closes_after=self._auto.longest if is_auto else CLOSING_TIME * rules.timeout,
            most_of_lower_band=SLOW_BATCH / self._each if self._each else inf,
            contended=self.contended(now),
            single=self.singles_left > 0,
            pipelined=rules.pipeline,
        )

    def committed(self, messages: int, handling: float, overhead: float) -> None:
        self.singles_left = max(0, self.singles_left - messages)
        self._each = handling / messages
        if self.rules.batch == "auto":
            self._auto.committed(messages, handling, overhead)
        if self._cap is not None:
            self._cap = self._cap + 1 + self._cap // 4 if self._cap < self.size else None

    def keeps_meeting(self, seq: int, cause: Abort) -> bool:
        """Tell whether one message has met a passing error so often in a row that it is its own."""
        if cause not in REPEAT_LIMITS:
            return False
        self._times_met = self._times_met + 1 if self._last_met == (seq, cause) else 1
        self._last_met = seq, cause
        return self._times_met >= REPEAT_LIMITS[cause]

    def aborted(
        self,
        batch: Sequence[T],
        cause: Abort,
        running: int | None,
        now: float,
        *,
        replay: bool,
        fatal: bool = False,
    ) -> Recovery[T]:
        """Rules 2, 3, 4 and 7.

        `running` is the place of the message whose handler was running, if one alone was.
        `replay` tells that these messages have been rolled back before.
        `fatal` tells that the running message would become a dead letter if it were charged.
        """
        if cause in (Abort.CONFLICT, Abort.ALLEGED_CONFLICT):
            self._cap = max(1, len(batch) // 2)
            self._contended_until = now + CONTENTION_LASTS
            return Recovery(returned=batch)
        self._auto.aborted()
        if cause is Abort.NAMED:
            return Recovery(replays=[batch] if batch else [])
        if len(batch) == 1:
            running = 0
        recovery: Recovery[T] = Recovery()
        if running is None:
            before, after = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        elif running > 0 and (cause is Abort.TIMEOUT or (fatal and cause is Abort.ERROR)):
            # It may have failed only because of those before it, so it is tried without them.
            before, after = batch[:running], batch[running:]
        else:
            recovery.at_fault = batch[running]
            before, after = batch[:running], batch[running + 1 :]

        if cause is not Abort.DECLINED and self.rules.on_abort == "singles":
            if self.singles_left:
                self.singles_left -= 1
            elif self.rules.batch == "auto":  # which may have grown to thousands
                self.singles_left = 2 * min(self.size, FIRST_SIZE) + 1
            elif self.size > 1:
                self.singles_left = 2 * self.size + 1
            recovery.returned = [*before, *after]
        elif recovery.at_fault is not None and not replay:
            recovery.replays = [[*before, *after]]
        else:
            # Keeping the halves apart means that no message runs again and again.
            recovery.replays = [before, after]
        recovery.replays = [group for group in recovery.replays if group]
        return recovery
