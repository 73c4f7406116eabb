"""What runs one slot, and the reports in which it tells the worker's loop how that went."""

from abc import ABC, abstractmethod
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ferryq.errors import StorageError
from ferryq.model.rows import Reply, Row
from ferryq.policy.batching import Closed
from ferryq.policy.scheduler.slot import Commit, Rollback, Slot
from ferryq.storage.source import Source
from ferryq.worker.delivery import Deliveries
from ferryq.worker.executors import Executors
from ferryq.worker.failures import Failed
from ferryq.worker.replies import Replier
from ferryq.worker.running_calls import Entry
from ferryq.worker.steps import Steps, run_on_event_loop, run_on_thread
from ferryq.worker.supervision import Supervision
from ferryq.worker.wakeups import Wakeups

if TYPE_CHECKING:
    from asyncio import Task


@dataclass
class Handled:
    """Plain handlers have finished these rows, which are yet to be acknowledged."""

    rows: list[Row]
    replies: list[Reply]
    seconds: float


@dataclass
class Committed:
    """A batch has committed these rows."""

    rows: list[Row]
    closed: Closed
    cost: Commit
    at: float


@dataclass
class Claimed:
    """The claim that travelled with a batch's commit has brought these rows."""

    rows: list[Row]


class Paused:
    """A handler has paused at a checkpoint."""


@dataclass
class Ended:
    """A slot has stopped. This is its outcome."""

    unstarted: list[Row] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)
    interrupted: bool = False
    rollback: Rollback | None = None
    accused: Failed | None = None
    """What the rollback costs the message that was running, if that proves to be at fault."""
    error: StorageError | None = None
    """What kept a batch from beginning or committing, through no fault of its messages."""
    still_running: list[Row] = field(default_factory=list)
    """Rows that must stay claimed, as their handler was given up but has not returned."""
    to_halve: list[Row] = field(default_factory=list)
    """A list that failed, with no telling which of its rows is at fault."""


class Returned:
    """A handler that was given up has returned at last."""


Report = Handled | Committed | Claimed | Paused | Ended | Returned


@dataclass
class Services:
    """What all of a worker's slots use."""

    source: Source
    executors: Executors
    wakeups: Wakeups
    supervision: Supervision | None = None
    stopping: bool = False
    lease_expires_at: float = 0.0
    """The host's time after which another worker may have taken over the claimed messages."""
    cancelled: set[tuple[int, int]] = field(default_factory=set)
    """The key and the claim of each row that was cancelled while this worker held it."""
    keep_results: dict[str, float | None] = field(default_factory=dict)
    """Each queue's setting, as it is stored for all processes."""

    def replier(self, queue: str, deliveries: Deliveries) -> Replier:
        """Make what turns the results of a queue's handlers into replies."""
        return Replier(queue, self.keep_results.get(queue), deliveries)


class Runner(ABC):
    """Runs one slot's handlers on a thread. The worker's loop calls its public methods."""

    def __init__(self, slot: Slot, deliveries: Deliveries, services: Services) -> None:
        self.slot = slot
        self.current: Row | None = None
        """The row whose plain handler is running."""
        self._deliveries, self._services = deliveries, services
        self._reports: deque[Report] = deque()
        self._entry: Entry | None = None
        """Where it tells a supervisor what it is running."""

    def start(self) -> None:
        self._services.executors.on_thread(self._run_on_thread, then=self._end)

    def _run_on_thread(self) -> None:
        with self._supervised() as self._entry:
            run_on_thread(self.steps())

    def _supervised(self) -> AbstractContextManager[Entry | None]:
        supervision = self._services.supervision
        return supervision.calls.entry() if supervision else nullcontext()

    @abstractmethod
    def steps(self) -> Steps:
        """Give all of the slot's work."""

    @abstractmethod
    def _end(self) -> None:
        """Report the outcome, once the steps are through."""

    @abstractmethod
    def enforce_timeout(self) -> None:
        """Give up on a handler that is overdue, or else wake the loop when it will be."""

    @property
    @abstractmethod
    def unfinished(self) -> list[Row]:
        """The rows that its handlers have begun, and that `abandon` would hand back."""

    @abstractmethod
    def abandon(self) -> None:
        """Give up on the running handler, as the worker's grace period is over."""

    def stop_if_cancelled(self) -> None:  # noqa: B027
        """Interrupt a handler whose message has been cancelled, if it can be interrupted."""

    def make_way(self, seq: int) -> None:  # noqa: B027
        """Give up SQLite's write lock, if it is held for a row that is about to be cancelled."""

    def resume(self) -> None:  # noqa: B027
        """Let a handler that paused go on."""

    def reports(self) -> list[Report]:
        """Take what the slot has reported since the last call."""
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def _report(self, report: Report) -> None:
        self._reports.append(report)
        self._services.wakeups.wake()


class OnEventLoop(Runner):
    """Makes a runner carry out its steps as a task on the event loop."""

    task: "Task[Any] | None" = None
    """The event loop's own task, once that has started."""

    def start(self) -> None:
        self._task = self._services.executors.on_event_loop(self._run())

    async def _run(self) -> None:
        import asyncio

        self.task = asyncio.current_task()
        try:
            with self._supervised() as self._entry:
                await run_on_event_loop(self.steps(), self._services.executors)
        finally:
            self._end()
