"""What a worker's threads share.

The dispatcher owns all scheduling state. Slots touch only what is here and their feed's buffer, and
leave everything else as errands for the dispatcher.
"""

import select
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from math import ceil
from time import monotonic
from typing import TYPE_CHECKING

from ferryq.errors import StorageError
from ferryq.policy.throttle import BURST
from ferryq.storage.rings import Bell, Ring
from ferryq.storage.rows import Row
from ferryq.storage.source import Outcomes, Source, by_queue
from ferryq.storage.wake_pipe import WakePipe
from ferryq.worker.meter import Meter
from ferryq.worker.plans import WorkerPlan
from ferryq.worker.slots import Slots

if TYPE_CHECKING:
    from ferryq.worker.feed import Feed

LOOK_AROUND_EVERY = 0.0005
PAUSE_AFTER_OUTAGE = 0.25
WORTH_A_THREAD = 200
WRITERS_PATIENCE = 0.1


class Desk:
    def __init__(self, plan: WorkerPlan, source: Source, slots: Slots) -> None:
        self.plan, self.source, self.slots = plan, source, slots
        self.database = source.database
        self.meter = Meter(plan.queues)
        self.outcomes = by_queue()
        """Not yet stored. Only the dispatcher touches them."""
        self.suspects: deque[tuple[Feed, Row]] = deque()
        """Claimed, to be run with nothing else in flight."""
        self.settling = False
        """Whether a slot's thread is storing acknowledgements."""
        self.errands: deque[Callable[[], object]] = deque()
        self.rings: deque[Ring] = deque()
        self.on_ring: Callable[[Ring], None] = lambda _: None
        """Called on whichever thread hears it first."""
        self.dispatcher = 0
        self.stopping = False
        self.writer_taken = False
        """Whether one of this worker's batches holds a database's only write lock."""
        self.writer_wanted = False
        throttled = any(queue.rate for queue in plan.queues.values())
        self.writers_patience = BURST / 2 if throttled else WRITERS_PATIENCE
        """For how long a batch may keep that lock from the dispatcher, or permits would lapse."""
        self.bell: Bell | None = None
        self._hearing = threading.Lock()
        self._wake_at = 0.0
        self._pipe = WakePipe()
        self.wake = self._pipe.wake
        source.rung = self.heard

    def may_write(self) -> bool:
        """Whether the dispatcher can write without waiting for this worker's own batch."""
        if self.writer_taken:
            self.writer_wanted = True
        return not self.writer_taken

    def settle(self) -> None:
        if not self.outcomes or not self.may_write():
            return
        outcomes = self.outcomes
        if self._can_settle_aside(outcomes.values()):
            self.outcomes, self.settling = by_queue(), True
            self.slots.run(partial(self._settle_aside, outcomes), then=self.wake)
        else:
            self._settle_here()

    def _settle_here(self) -> None:
        self.source.settle(self.outcomes)
        settled, self.outcomes = self.outcomes, by_queue()
        self._count(settled)

    def _can_settle_aside(self, outcomes: Collection[Outcomes]) -> bool:
        """The next claim need not wait for acknowledgements, which make nothing ready."""
        return (
            not (self.database.single_writer or self.settling or self.stopping)
            and not any(each.setbacks or each.released for each in outcomes)
            and sum(len(each.handled) for each in outcomes) >= WORTH_A_THREAD
        )

    def _settle_aside(self, outcomes: Mapping[str, Outcomes]) -> None:
        stored = False
        with suppress(StorageError):
            self.source.settle(outcomes)
            stored = True

        def finish() -> None:
            self.settling = False
            if stored:
                self._count(outcomes)
                return
            for queue, unsettled in outcomes.items():
                self.outcomes[queue].handled += unsettled.handled
                self.outcomes[queue].replies += unsettled.replies
            self._settle_here()  # where its error, if it comes again, is dealt with

        self.errands.append(finish)

    def _count(self, settled: Mapping[str, Outcomes]) -> None:
        for queue, outcomes in settled.items():
            self.meter.handled(queue, outcomes.handled, self.database.now())
            self.meter.set_back(queue, outcomes.setbacks)

    def later(self, errand: Callable[[], object]) -> None:
        self.errands.append(errand)
        self.wake()

    def hear(self) -> None:
        """A batch calls this between messages: a waiting thread would get the GIL only in 5 ms."""
        with self._hearing:
            if self.bell:
                self.heard(self.bell.hear())

    def heard(self, rings: Iterable[Ring]) -> None:
        for ring in rings:
            self.on_ring(ring)
            self.rings.append(ring)
        if self.rings and threading.get_ident() != self.dispatcher:
            self.wake()

    def wake_in(self, seconds: float) -> None:
        self._wake_at = min(self._wake_at, monotonic() + seconds)

    def wait(self, longest: float) -> None:
        """Sleep until something rings, a slot has news, or a time given to `wake_in` comes."""
        poll = select.poll()
        timeout = 0 if self.rings else min(longest, self._wake_at - monotonic())
        if self.bell:
            timeout = min(timeout, self.bell.patience())
        for descriptor in (self._pipe.fileno(), *(self.bell.filenos() if self.bell else ())):
            poll.register(descriptor, select.POLLIN)
        poll.poll(max(0, ceil(timeout * 1000)))
        self._pipe.was_woken()
        self._wake_at = float("inf")

    def close(self) -> None:
        with self._hearing:
            if self.bell:
                self.bell.close()
            self.bell = None
        self._pipe.close()
        self.slots.close()
        self.source.close()
