"""The one owner of a worker's scheduling state: events come in, and commands go out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf

from ferryq.model.claims import Head
from ferryq.model.rows import Row
from ferryq.policy.batching import Batching
from ferryq.policy.scheduler import recovery
from ferryq.policy.scheduler.commands import (
    Claim,
    ClaimSuccessors,
    Command,
    FindTenants,
    Peek,
    QueueCommand,
    Release,
    SaveCrashes,
    TakePermit,
)
from ferryq.policy.scheduler.plans import PoolPlan, QueueTraits
from ferryq.policy.scheduler.pool import Pool
from ferryq.policy.scheduler.pool_queue import PoolQueue
from ferryq.policy.scheduler.serial_queue import SerialQueue
from ferryq.policy.scheduler.shared import Shared, WriteLock
from ferryq.policy.scheduler.slot import Commit, Outcome, Rollback, Slot
from ferryq.policy.scheduler.suspects import Suspect
from ferryq.policy.shares import Shares


class Scheduler:
    """One thread calls it. It answers each command of a tick before it asks for the next.

    A tick may be dropped at any command, as when the database fails. The next one carries on.
    """

    def __init__(
        self,
        pools: Sequence[PoolPlan],
        queues: Mapping[str, QueueTraits],
        *,
        single_writer: bool = False,
        most_slots: int | None = None,
    ) -> None:
        self.write_lock = WriteLock(exclusive=single_writer)
        self._shared = Shared(self.write_lock)
        self.clock = self._shared.clock
        self.batching = {
            name: Batching(traits.rules, min(traits.targets.values(), default=None))
            for name, traits in queues.items()
            if traits.rules
        }
        self.pools = {plan.name: Pool(plan, queues, self.batching, self._shared) for plan in pools}
        self._pools_of: dict[str, list[Pool]] = defaultdict(list)
        for pool in self.pools.values():
            for name in pool.queues:
                self._pools_of[name].append(pool)
        self._most_slots = most_slots
        # Rule 4: a database's only writer is shared in proportion to the pools' concurrency.
        self._write_time = Shares({plan.name: plan.concurrency.most for plan in pools})
        self._stopping = False

    @property
    def idle(self) -> bool:
        """Whether nothing runs, and nothing that could is known of."""
        return not self._shared.suspects.waiting and not any(
            pool.slots or (pool.is_open and pool.active.queues) for pool in self.pools.values()
        )

    def priorities(self, queue: str) -> frozenset[int]:
        """Give the priorities of a queue that the worker serves just now."""
        pools = (pool for pool in self._pools_of[queue] if pool.is_open)
        return frozenset[int]().union(*(pool.queues[queue].claimer.allowed for pool in pools))

    # Events from outside

    def set_time(self, steady: float, database: float, processor: float = 0.0) -> None:
        self.clock.steady, self.clock.database, self.clock.processor = steady, database, processor

    def notified(self, arrivals: Iterable[tuple[str, int]]) -> None:
        """Messages of these queues and priorities have become ready."""
        for name, priority in arrivals:
            for pool in self._pools_of.get(name, ()):
                if priority in (queue := pool.queues[name]).claimer.allowed:
                    queue.notified(priority)
                    pool.active.update(queue)
        self._set_barriers()

    def polled(self, tops: Mapping[str, int]) -> None:
        """A heartbeat has found each queue's highest ready priority. More may lie below it."""
        self.notified(tops.items())
        for name, top in tops.items():
            for pool in self._pools_of.get(name, ()):
                if min((queue := pool.queues[name]).claimer.allowed, default=inf) <= top:
                    queue.claimer.peeks.stale = True
                    pool.active.touch(queue)

    def place_freed(self, name: str) -> None:
        """A worker has settled messages of a queue that has limits."""
        for pool in self._pools_of.get(name, ()):
            if (queue := pool.queues[name]).traits.limited:
                queue.claimer.place_freed()
                pool.active.touch(queue)

    def set_paused(self, name: str, priorities: frozenset[int]) -> None:
        for pool in self._pools_of[name]:
            if pool.queues[name].pause(priorities):
                pool.active.update(pool.queues[name])

    def suspend(self, name: str, seconds: float) -> None:
        """Leave a queue alone for a while, as after an error that concerns only it."""
        for pool in self._pools_of[name]:
            pool.queues[name].suspended_until = self.clock.steady + seconds
            pool.active.update(pool.queues[name])

    def recall(self) -> None:
        """Start nothing more of what is claimed, as another worker may have taken it over."""
        suspects = self._shared.suspects.waiting
        while suspects:
            self._queue_of(suspects[0]).release([suspects.popleft().row])
        self._recall_slots()

    def stop(self) -> None:
        self._stopping = True
        self.recall()

    # Answers to commands

    def peeked(self, peek: Peek, heads: list[Head], seconds: float) -> None:
        self._queue_of(peek).claimer.peeked(heads, seconds)

    def found_tenants(
        self, search: FindTenants, tenants: list[str], look_again_at: float = inf
    ) -> None:
        """`look_again_at` is when a tenant that was left out may be below its limits."""
        self._queue_of(search).backlog.found_tenants(search.priority, tenants)
        self._queue_of(search).claimer.passed_over(look_again_at)

    def permitted(self, command: TakePermit, granted: bool, next_permit_at: float) -> None:
        queue = self._queue_of(command)
        queue.has_permit, queue.next_call_at = granted, next_permit_at

    def reserved(
        self, command: QueueCommand, granted: int, next_permit_at: float, most_ahead: int
    ) -> None:
        self._queue_of(command).claimer.reserved(granted, next_permit_at, most_ahead)

    def claimed(self, claim: Claim, rows: list[Row]) -> None:
        self._queue_of(claim).claimer.claimed(claim, rows)

    def claimed_successors(self, claim: ClaimSuccessors, rows: list[Row]) -> None:
        self._queue_of(claim).claimer.claimed_successors(claim, rows)

    # Events from slots

    def progressed(self, slot: Slot, current: Row | None) -> None:
        """A slot's plain handler is now at this row."""
        slot.current = current or slot.current

    def handled(self, slot: Slot, rows: list[Row], seconds: float) -> None:
        """A slot's plain handlers have finished these rows, in so many seconds."""
        self._queue_of(slot).pace.observe(len(rows), seconds)
        self._shared.suspects.note_settled(rows)

    def committed(self, slot: Slot, rows: list[Row], commit: Commit) -> None:
        self._shared.suspects.note_settled(rows)
        queue = self._queue_of(slot)
        overhead = commit.seconds - commit.handling_seconds + queue.claimer.seconds
        self.batching[slot.queue].committed(commit.messages, commit.handling_seconds, overhead)
        queue.pace.observe(commit.messages, commit.seconds)

    def claimed_with_commit(self, slot: Slot, rows: list[Row]) -> None:
        """The claim that a slot took from its buffer has brought these rows."""
        queue = self._queue_of(slot)
        assert isinstance(queue, SerialQueue)
        queue.claimed_with_commit(rows)

    def rolled_back(self, slot: Slot, rollback: Rollback) -> bool:
        """Tell whether the message that was running is at fault. `finished` must follow."""
        queue, can_disconnect = self._queue_of(slot), not self.write_lock.exclusive
        return recovery.plan_replays(queue, slot, rollback, self.clock.steady, can_disconnect)

    def paused(self, slot: Slot) -> None:
        """A handler has paused at a checkpoint, and its slot is free until it is resumed."""
        self.pools[slot.pool].paused(slot)

    def finished(self, slot: Slot, outcome: Outcome) -> None:
        self._shared.suspects.note_settled([failure.row for failure in outcome.failures])
        recovery.put_away(self._queue_of(slot), slot, outcome)
        self.pools[slot.pool].finished(slot)
        if slot is self.write_lock.holder:
            self._write_time.spend(slot.pool, self.clock.steady - slot.started_at)
            self.write_lock.holder = None

    def _queue_of(self, it: QueueCommand | Slot | Suspect) -> PoolQueue:
        return self.pools[it.pool].queues[it.queue]

    # Commands

    def tick(self, rest: float = 0.0) -> Iterator[Command]:
        """Give the commands that are due. Afterwards `clock.wake_at` is the time of the next tick.

        `rest` is for how long the database must be left to the application.
        """
        self.write_lock.rest, self.clock.wake_at = rest, inf
        for command in self._decide():
            yield from self.releases()
            yield command
        yield from self.releases()

    def releases(self) -> Iterator[Release]:
        """Give the releases that events have called for. A tick gives them too."""
        while self._shared.releases:
            yield self._shared.releases.pop(0)

    def _decide(self) -> Iterator[Command]:
        pools = self.pools.values()
        for pool in pools:
            yield from pool.replay()
        if self._stopping:
            for pool in pools:
                yield from pool.resume_paused(inf)  # Each has only the grace period left.
        elif left := self._shared.suspects.hold_left(self.clock.steady):
            self.clock.wake_in(left)
            yield from self._try_suspect_alone()
        else:
            yield from self._run_suspects_in_company()
            for pool in pools:
                yield from pool.refresh()
            for pool in self._pools_in_turn():
                busy = sum(each.busy for each in pools)
                yield from pool.dispatch(self._most_slots - busy if self._most_slots else pool.size)
            self._set_barriers()
            suspects = self._shared.suspects
            if suspects.waiting and not (suspects.on_trial or self.write_lock.holder):
                self.clock.wake_in(0)

    def _pools_in_turn(self) -> list[Pool]:
        pools = list(self.pools.values())
        if len(pools) == 1:
            return pools
        tops = {pool: max(pool.active.tops.values(), default=-inf) for pool in pools}
        self._write_time.contend([pool.plan.name for pool in pools if pool.active.tops])
        used = {pool: self._write_time.used(pool.plan.name) for pool in pools}
        if self._most_slots:  # The pools compete for slots too, and urgency decides that.
            return sorted(pools, key=lambda pool: (-tops[pool], used[pool]))
        return sorted(pools, key=lambda pool: (used[pool], -tops[pool]))

    def _set_barriers(self) -> None:
        pools = self.pools.values()
        competing = len(pools) > 1 and (self.write_lock.holder or self._most_slots)
        newest = {pool: pool.newest_top() for pool in pools} if competing else {}
        for pool in pools:
            others = (top for other, top in newest.items() if other is not pool)
            pool.urgent_elsewhere = max(others, default=-inf)
            pool.set_barriers()

    def _recall_slots(self) -> None:
        for pool in self.pools.values():
            for queue in pool.active.queues.values():
                queue.recall()

    def _try_suspect_alone(self) -> Iterator[Command]:
        suspects = self._shared.suspects
        if suspects.on_trial and self._queue_of(suspects.on_trial).slots:
            return
        self._recall_slots()
        for pool in self.pools.values():
            yield from pool.resume_paused(pool.size)
        if suspects.waiting and not any(pool.slots for pool in self.pools.values()):
            suspect = suspects.waiting[0]
            yield from self._put_on_trial(suspect)
            yield self.pools[suspect.pool].start_alone(self._queue_of(suspect), suspect.row)

    def _run_suspects_in_company(self) -> Iterator[Command]:
        suspects = self._shared.suspects
        if (alone := suspects.on_trial) and not alone.tried_in_company:
            if not self.write_lock.request():
                return
            yield SaveCrashes(alone.queue, alone.row, abs(alone.row.crashes))
            suspects.on_trial = None
        for suspect in list(suspects.waiting):
            if not suspect.tried_in_company:
                suspects.waiting.remove(suspect)
            elif suspects.on_trial or not self.write_lock.request():
                continue
            else:
                yield from self._put_on_trial(suspect)
            (queue := self._queue_of(suspect)).run_next(suspect.row)
            self.pools[suspect.pool].active.touch(queue)

    def _put_on_trial(self, suspect: Suspect) -> Iterator[Command]:
        """A negative count of crashes tells whoever recovers the message to charge it."""
        yield SaveCrashes(suspect.queue, suspect.row, -abs(suspect.row.crashes))
        self._shared.suspects.waiting.remove(suspect)
        self._shared.suspects.on_trial = suspect
