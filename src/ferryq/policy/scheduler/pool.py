"""A pool: a number of slots, and the choice of what each free one does next."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from math import inf

from ferryq.model.priority import band
from ferryq.model.rows import Row
from ferryq.policy.batching import SLOW_BATCH, Batching
from ferryq.policy.scaling import Scaler
from ferryq.policy.scheduler.active import ActiveQueues
from ferryq.policy.scheduler.commands import Command, Resume, Start
from ferryq.policy.scheduler.limited_queue import LimitedQueue
from ferryq.policy.scheduler.ordering import QueueOrder, Rank, urgency_needed
from ferryq.policy.scheduler.plans import PoolPlan, QueueTraits
from ferryq.policy.scheduler.pool_queue import PoolQueue
from ferryq.policy.scheduler.preemption import Preemption
from ferryq.policy.scheduler.serial_queue import SerialQueue
from ferryq.policy.scheduler.shared import Shared
from ferryq.policy.scheduler.slot import Slot

RESCALE_EVERY = 0.1

Attempt = Generator[Command, None, bool]
"""Commands, and then whether they came to anything."""


class Pool:
    """Chooses the queue that each free slot serves, and tells running slots when to make way."""

    def __init__(
        self,
        plan: PoolPlan,
        traits: Mapping[str, QueueTraits],
        batching: Mapping[str, Batching],
        shared: Shared,
    ) -> None:
        self.plan, self._shared, self._clock = plan, shared, shared.clock
        self._order = QueueOrder(
            list(plan.priorities), plan.queue_weights, plan.band_weights, strict=plan.strict
        )
        self.queues = {
            name: _queue_class(plan, traits[name])(
                plan, traits[name], batching.get(name), self._order, shared
            )
            for name in plan.priorities
        }
        self.active = ActiveQueues(shared)
        self.slots: dict[Slot, None] = {}
        self.size = plan.concurrency.least
        self.is_open = True
        self.urgent_elsewhere = -inf
        """The priority of another pool's new work that needs something which this pool holds."""
        self._busiest = 0
        self._paused: list[Slot] = []
        self._replaying: list[Slot] = []
        """Slots that have ended, and keep their place in order to run their replays."""
        self._has_plain = any(queue.traits.has_plain for queue in self.queues.values())
        self._preemption = Preemption(shared.clock)
        self._scaler = Scaler(*plan.concurrency) if len(set(plan.concurrency)) > 1 else None

    @property
    def busy(self) -> int:
        return len(self.slots) - len(self._paused)

    def take_busiest(self) -> int:
        """Give the most slots that were in use at once since the last call."""
        busiest, self._busiest = self._busiest, len(self.slots)
        return busiest

    # Events

    def paused(self, slot: Slot) -> None:
        slot.paused = True
        rank = self._rank(slot)
        slot.resumes_at = self._order.claimed + self._order.longest_pause(slot.queue, rank[1])
        self._paused.append(slot)
        self._preemption.withdraw()

    def finished(self, slot: Slot) -> None:
        self.active.touch(self.queues[slot.queue])
        if slot.paused:
            self._paused.remove(slot)
        if slot.replays:
            self._replaying.append(slot)
        else:
            self._free(slot)

    def _free(self, slot: Slot) -> None:
        del self.slots[slot]
        self.queues[slot.queue].vacated(slot)

    # Commands

    def refresh(self) -> Iterator[Command]:
        """Bring what is known of the queues up to date, and size the pool to it."""
        hours = self.plan.hours
        self.is_open = hours is None or hours.is_open(self._clock.database)
        if self.is_open:
            yield from self.active.refresh()
        else:
            self.active.put_off()
        if self._scaler:
            self.size = self._scaler.resize(self.active.demand(len(self.slots)), self._clock.steady)
            if self.active.tops:
                self._clock.wake_in(RESCALE_EVERY)

    def dispatch(self, most: int) -> Iterator[Command]:
        """Put free slots to use, but no more than `most` of them."""
        limit = min(self.size, self.busy + most)
        while (free := limit - self.busy) > 0:
            paused = max(self._paused, key=self._rank, default=None)
            has_waited_enough = paused and self._order.claimed >= paused.resumes_at
            if not has_waited_enough and (yield from self._start_best(free, paused)):
                continue
            if not paused:
                break
            yield self._resume(paused)
        if free <= 0 and self._has_plain and (waiting := self._best_waiting()):
            plain = (slot for slot in self.slots if not (slot.batch or slot.paused))
            self._preemption.ask(waiting[0], {slot: self._rank(slot) for slot in plain})
        else:
            self._preemption.withdraw()
        if len(self.active.queues) == 1 and not self._paused and self.is_open:
            [queue] = self.active.queues.values()
            yield from queue.prefetch(self.size)

    def replay(self) -> Iterator[Command]:
        """Start the next batch of each slot that is recovering from a rollback."""
        while self._replaying:
            ended = self._replaying.pop()
            queue = self.queues[ended.queue]
            self._free(ended)
            if ended.recalled:
                queue.release([row for replay in ended.replays for row in replay.rows])
                continue
            rows, pipelined = ended.replays.popleft()
            slot = self._occupy(queue, rows)
            assert slot.batch
            slot.batch = replace(
                slot.batch, repeats=1, pipelined=slot.batch.pipelined and pipelined
            )
            # Halving must get somewhere before urgent work may interrupt it, or it never would.
            slot.chosen_over = inf
            slot.replays, slot.replaying = ended.replays, ended.replaying
            yield Start(slot.queue, slot)

    def start_alone(self, queue: PoolQueue, row: Row) -> Start:
        slot = self._occupy(queue, [row])
        slot.chosen_over = inf
        return Start(slot.queue, slot)

    def resume_paused(self, slots: float) -> Iterator[Command]:
        """Let paused handlers go on, until so many slots are busy."""
        self._preemption.withdraw()
        while self._paused and self.busy < slots:
            yield self._resume(self._paused[-1])

    def _resume(self, slot: Slot) -> Resume:
        slot.paused = False
        self._paused.remove(slot)
        return Resume(slot.queue, slot)

    def _start_best(self, free: int, paused: Slot | None) -> Attempt:
        """Start the best queue that can be. A paused handler's slot takes only more urgent work."""
        write_lock, tops = self._shared.write_lock, self.active.tops
        if write_lock.holder and not self._has_plain:
            holds_it = write_lock.holder in self.slots and write_lock.holder.queue in tops
            if len(tops) > holds_it:
                write_lock.request()
            return False
        names = self._queues_in_turn()
        for name, runner_up in zip_longest(names, names[1:]):
            queue, top = self.queues[name], tops[name]
            above = self._urgency_to_beat(queue, paused)
            if top <= above:
                continue
            if queue.traits.has_plain or self._may_open_batch(queue):
                if runner_up and not self._order.binding:
                    above = max(above, tops[runner_up] - 1)  # Below that, it is the other's turn.
                yield from self._top_up(queue, free, above, names)
                if (new_top := self.active.update(queue)) is None:
                    continue
                if new_top < top and (paused or len(names) > 1) and not self._order.by_shares:
                    return True  # What was expected is gone, so the choice must be made again.
                if (yield from self._start(queue, free)):
                    return True
            if self._order.binding:
                break
        return False

    def _queues_in_turn(self) -> list[str]:
        tops = self.active.tops
        if self.plan.band_weights:
            levels = {name: self.queues[name].backlog.levels or [tops[name]] for name in tops}
            self._order.weigh({name: set(map(band, levels[name])) for name in tops})
        return self._order.arrange(tops, holding=lambda name: bool(self.queues[name].buffer))

    def _urgency_to_beat(self, queue: PoolQueue, paused: Slot | None) -> float:
        above = urgency_needed(queue.place, against=self._rank(paused)) if paused else -inf
        if (rest := self._shared.write_lock.rest) and queue.backlog_priority is not None:
            self._clock.wake_in(rest)
            return max(above, queue.backlog_priority)
        return above

    def _top_up(
        self, queue: PoolQueue, free: int, above: float, contenders: list[str]
    ) -> Iterator[Command]:
        needed = queue.needed(free)
        wanted = queue.prefetch_size(free, self.size)
        wanted = self._order.portion(queue.name, wanted, needed, contenders)
        yield from queue.top_up(min(needed, wanted), wanted, above)

    def _may_open_batch(self, queue: PoolQueue) -> bool:
        write_lock = self._shared.write_lock
        if write_lock.holder and write_lock.holder not in queue.slots:
            write_lock.request()
        return not write_lock.holder and queue.may_open_batch()

    def _start(self, queue: PoolQueue, free: int) -> Attempt:
        buffer, is_transacted = queue.buffer, queue.traits.is_transacted
        if not (first := buffer.first()):
            return False
        if queue.traits.rate_counts_calls:
            yield from queue.ask_for_permit()
            if not queue.has_permit:
                self.active.update(queue)
                return False
        if queue.batching and is_transacted(first) and self._may_open_batch(queue):
            if not self._worth_opening_batch(queue, queue.batching):
                return False
            starts = [buffer.take_batch(queue.batch_plan())]
        else:
            # While no batch can open, a plain message need not wait behind transacted ones.
            starts = [queue.take_plain() for _ in range(queue.useful_plain_slots(free))]
        slots = [self._occupy(queue, rows) for rows in starts if rows]
        self.active.update(queue)
        self._set_barrier(queue, self._rival())
        for slot in slots:
            slot.chosen_over = buffer.barrier
            yield Start(slot.queue, slot)
        return bool(slots)

    def _worth_opening_batch(self, queue: PoolQueue, batching: Batching) -> bool:
        ages = [self._clock.steady - slot.started_at for slot in queue.batches]
        batching.width.observe(len(ages), self._clock.steady, self._clock.processor)
        if queue.has_overtaker or batching.worth_opening(len(queue.buffer), ages):
            return True
        self._clock.wake_in(SLOW_BATCH)
        return False

    def _occupy(self, queue: PoolQueue, rows: list[Row]) -> Slot:
        now, write_lock = self._clock.steady, self._shared.write_lock
        is_batch = bool(queue.batching) and queue.traits.is_transacted(rows[0])
        buffer = queue.buffer_for(rows, is_batch=is_batch)
        slot = Slot(self.plan.name, queue.name, buffer, rows, now, current=rows[0])
        if is_batch:
            slot.batch = queue.batch_plan()
            write_lock.holder = slot if write_lock.exclusive else None
        self.slots[slot] = queue.slots[slot] = None
        self._busiest = max(self._busiest, len(self.slots))
        self.active.touch(queue)
        return slot

    # Making way for urgent work

    def set_barriers(self) -> None:
        """Rule 6: tell the running slots what urgency is waiting behind them."""
        if self.slots:
            rival = self._rival()
            for name in {slot.queue for slot in self.slots}:
                self._set_barrier(self.queues[name], rival)

    def _set_barrier(self, queue: PoolQueue, rival: tuple[Rank, PoolQueue] | None) -> None:
        barriers = [queue.overtaking_top(), self.urgent_elsewhere]
        if rival and rival[1] is not queue:
            barriers.append(urgency_needed(queue.place, against=rival[0]))
        paused = max(self._paused, key=self._rank, default=None)
        if paused or queue.batching:
            barriers.append(self._urgency_to_beat(queue, paused) + 1)
        queue.set_barrier(max(barriers))

    def _rival(self) -> tuple[Rank, PoolQueue] | None:
        """Give the best queue that the running ones keep from starting, and its rank."""
        in_the_way = self.busy >= self.size or self._order.binding or self._shared.write_lock.holder
        has_rivals = len(self.active.queues) > 1 and not self.plan.queue_weights
        return self._best_waiting() if in_the_way and has_rivals else None

    def _best_waiting(self) -> tuple[Rank, PoolQueue] | None:
        best: tuple[Rank, PoolQueue] | None = None
        for name, top in self.active.tops.items():
            queue = self.queues[name]
            # Under weights, a backlog that has had a turn waits for its next.
            urgency = queue.backlog.newcomer if self._order.weighted else top
            if urgency is None or (best and best[0] >= (queue.place, urgency)):
                continue
            if self._order.binding or not queue.batching or queue.could_use_slot():
                best = (queue.place, urgency), queue
        return best

    def newest_top(self) -> float:
        """Give the priority of the best work that has just come, if a slot is free for it."""
        if self.busy >= self.size:
            return -inf
        waiting = (self.queues[name] for name in self.active.tops)
        newcomers = (queue.backlog.newcomer for queue in waiting if queue.could_use_slot())
        return max((priority for priority in newcomers if priority is not None), default=-inf)

    def _rank(self, slot: Slot) -> Rank:
        queue = self.queues[slot.queue]
        return queue.place, queue.urgency(slot.current or slot.rows[0])


def _queue_class(plan: PoolPlan, traits: QueueTraits) -> type[PoolQueue]:
    if traits.limited:
        return LimitedQueue
    in_turn = traits.rules and not (traits.rules.concurrent or traits.has_plain)
    by_priority = not (traits.aging or plan.band_weights)
    return SerialQueue if traits.claims_with_commits and in_turn and by_priority else PoolQueue
