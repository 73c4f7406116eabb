"""One queue as one pool sees it: what is ready in storage, what is claimed, and what runs."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from operator import attrgetter

from ferryq.model.rows import Row, message_count
from ferryq.policy.batching import SLOW_BATCH, Batching, BatchPlan
from ferryq.policy.scheduler.backlog import Backlog
from ferryq.policy.scheduler.buffer import PrefetchBuffer
from ferryq.policy.scheduler.claiming import Claimer
from ferryq.policy.scheduler.commands import Command, Release, TakePermit
from ferryq.policy.scheduler.lists import Lists
from ferryq.policy.scheduler.ordering import QueueOrder
from ferryq.policy.scheduler.plans import PoolPlan, QueueTraits
from ferryq.policy.scheduler.shared import Shared
from ferryq.policy.scheduler.slot import Slot
from ferryq.policy.scheduler.suspects import SUSPECT_AFTER, Suspect
from ferryq.policy.sizing import Pace

STALE_BUFFER = 0.25
QUICK_HANDLER = 0.005
SLOW_SLOT = 0.015
# A queue's batches are claimed ahead by so many times what one plain slot's messages would be.
REACH = 2
# A claim on PostgreSQL slows the batch that it runs beside, so such claims are few and large.
OVERLAPPING_REACH = 12


class PoolQueue:
    """Decides when one queue's prefetch buffer is filled, overtaken or released."""

    def __init__(
        self,
        pool: PoolPlan,
        traits: QueueTraits,
        batching: Batching | None,
        order: QueueOrder,
        shared: Shared,
    ) -> None:
        self.name, self.traits, self.batching = traits.name, traits, batching
        self.place = order.place(self.name)
        self.backlog = Backlog(traits.aging, order.band_weights)
        self._served = pool.priorities[self.name]
        self.claimer = Claimer(pool.name, traits, self.backlog, self._served, shared.clock)
        self.buffer = self.new_buffer()
        self.lists = Lists(traits.list_rules, shared.clock) if traits.longest_list else None
        self.pace = Pace()
        self.slots: dict[Slot, None] = {}
        self.suspended_until = -inf
        self.has_permit = False
        self.next_call_at = -inf
        """When a rate that counts calls has its next permit, on the database's clock."""
        self.backlog_priority: int | None = None
        """The lowest priority of the last claim, if that left more behind."""
        self._pool, self._order = pool.name, order
        self._shared, self._clock = shared, shared.clock
        self._filled_at, self._mean_size = 0.0, 0
        self._last_claimed: Row | None = None
        self._overtaker: Row | None = None
        """The first of the rows that were last claimed ahead of others."""

    def new_buffer(self) -> PrefetchBuffer:
        is_mixed = self.batching and self.traits.has_plain
        return PrefetchBuffer(self.urgency, self.traits.is_transacted if is_mixed else None)

    # What it has to offer

    def urgency(self, row: Row) -> int:
        return self.backlog.effective(row.priority, row.ready_at, self._clock.database)

    def top(self) -> int | None:
        """Give the urgency of the best message that could start."""
        clock = self._clock
        if (
            wait := max(self.suspended_until - clock.steady, self.next_call_at - clock.database)
        ) > 0:
            clock.wake_in(wait)
            return None
        tops = [self.urgency(row)] if (row := self.buffer.first()) else []
        if self.claimer.can_claim():
            tops.append(self.backlog.top(self._clock.database))
        return max(tops, default=None)

    def unclaimed_top(self) -> float:
        """Give the priority of the best unclaimed message that may overtake claimed ones."""
        if not self.claimer.can_claim():
            return -inf
        if not self.backlog.weighted:
            return max(self.backlog.levels)
        # Under weights, a priority that has had a turn waits for its next.
        newcomer = self.backlog.newcomer
        return -inf if newcomer is None else newcomer

    def overtaking_top(self) -> float:
        """Give the urgency for which this queue's own running slots must make way."""
        claimed = self._overtaker.priority if self._overtaker and self.has_overtaker else -inf
        return max(self.unclaimed_top(), claimed)

    @property
    def has_overtaker(self) -> bool:
        return self._overtaker is not None and self.buffer.first() is self._overtaker

    @property
    def idle(self) -> bool:
        lingers = self.lists and self.lists.lingering
        return self.claimer.idle and not (self.buffer or self.slots or lingers)

    @property
    def batches(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.batch] if self.batching else []

    def may_open_batch(self) -> bool:
        """Rule 4: whether the queue's own limit allows one more batch."""
        return bool(self.batching and self.batching.may_open(len(self.batches), self._clock.steady))

    def batch_plan(self) -> BatchPlan:
        assert self.batching
        plan = self.batching.plan(self._clock.steady)
        if self.traits.rate_counts_calls:
            return replace(plan, size=1, repeats=1)
        # Under weights and aging, bands are meant to be mixed.
        return plan if self.backlog.strict else replace(plan, most_of_lower_band=inf)

    def useful_plain_slots(self, free: int) -> int:
        """Give how many of the free slots would help its plain handlers."""
        if self.batching or self.lists:
            return 1
        oldest = next(iter(self.slots), None)
        is_slow = oldest and self._clock.steady - oldest.started_at >= SLOW_SLOT
        if self.pace.never_waits and not is_slow:
            return 0 if oldest else 1  # More threads would only get in each other's way.
        return free

    def needed(self, free: int) -> int:
        """Give how many rows in hand would fill a batch, a list or else the free slots."""
        return max(self.batching.limit if self.batching else 0, self.traits.longest_list) or free

    def could_use_slot(self) -> bool:
        return self.useful_plain_slots(1) > 0 if self.traits.has_plain else self.may_open_batch()

    # Slots

    def take_plain(self) -> list[Row]:
        """Take the rows for the first call that needs no transaction."""
        is_transacted = self.traits.is_transacted
        if not (row := self.buffer.take_first(lambda row: not is_transacted(row))):
            return []
        return self.lists.gather(row, self.buffer) if self.lists else [row]

    def buffer_for(self, rows: list[Row], *, is_batch: bool) -> PrefetchBuffer:
        """Give the buffer from which a slot goes on after these rows."""
        needs_permits = self.traits.rate_counts_calls and not is_batch
        return self.new_buffer() if needs_permits else self.buffer

    def set_barrier(self, urgency: float) -> None:
        self.buffer.barrier = urgency

    def vacated(self, slot: Slot) -> None:
        del self.slots[slot]
        if slot.buffer is not self.buffer:
            self.buffer.put_back(slot.buffer.take_all())

    # Events

    def notified(self, priority: int) -> None:
        is_held = self.backlog.weighted and self._holds(priority)
        self.claimer.notified(priority)
        if is_held:
            self.backlog.had_a_turn(priority)

    def _holds(self, priority: int) -> bool:
        rows = [*self.buffer.rows(), *(row for slot in self.batches for row in slot.rows)]
        return priority not in self.backlog.levels and any(row.priority == priority for row in rows)

    def pause(self, paused: frozenset[int]) -> bool:
        """Leave these priorities alone. Tell whether that is a change."""
        if (allowed := self._served - paused) == self.claimer.allowed:
            return False
        self.claimer.allowed, self.claimer.peeks.stale = allowed, True
        self.backlog.peeked([])
        self.recall()
        return True

    def recall(self) -> None:
        """End its slots after their current messages, and release all that has not started."""
        for slot in self.slots:
            slot.recalled = True
        self.flush()

    def run_next(self, row: Row) -> None:
        self._filled_at = self._clock.steady
        self.buffer.put_back([row])

    def flush(self) -> None:
        self._publish()
        self.release(self.buffer.take_all())
        if self.lists:
            self.release(self.lists.take_lingering())

    def release(self, rows: list[Row]) -> None:
        if rows:
            self._shared.releases.append(Release(self.name, rows))
            self._shared.suspects.note_settled(rows)
            self._order.returned(self.name, message_count(rows))
            self.backlog.returned([row for row in rows if row.priority in self.claimer.allowed])

    # Commands

    def refresh(self, peek_every: float) -> Iterator[Command]:
        """Release a buffer that is not moving, and peek at the queue if it is time."""
        clock, peeks = self._clock, self.claimer.peeks
        self._publish()  # An error may have cut the last claim short.
        if self.buffer and (fresh_for := self._filled_at + STALE_BUFFER - clock.steady) > 0:
            clock.wake_in(fresh_for)
        elif self.buffer:
            self.release(self.buffer.take_all())
            self.pace.stalled()
        if self.lists and (ripe := self.lists.ripe()):
            self._filled_at = clock.steady
            self.buffer.put_back(ripe)
        self._note_held_bytes()
        seems_empty = not (self.backlog.levels or self.buffer)
        due_at = peeks.due_at(0 if peeks.stale and seems_empty else peek_every)
        if (wait := max(due_at, self.suspended_until) - clock.steady) > 0:
            clock.wake_in(wait)
        elif not self._shared.write_lock.holder:
            yield self.claimer.peek()

    def top_up(self, needed: int, wanted: int, above: float) -> Iterator[Command]:
        """Claim up to `wanted` rows more urgent than `above`, unless `needed` ones are in hand."""
        if not self.claimer.can_claim():
            return
        in_hand, overtaken = self.buffer.first_below(self.unclaimed_top(), within=needed)
        if in_hand >= needed or self.has_overtaker:
            return
        if overtaken:
            yield from self._overtake(overtaken, needed - in_hand, above)
        else:
            yield from self._fill(wanted - in_hand, above)

    def ask_for_permit(self) -> Iterator[Command]:
        """Set `has_permit` to whether a call may start. If not, leave the rows to other workers."""
        self.has_permit = False
        if self._shared.write_lock.request():
            yield TakePermit(self._pool, self.name)
            if not self.has_permit:
                self.release(self.buffer.take_all())

    def prefetch(self, slots: int) -> Iterator[Command]:
        """While quick handlers run, claim what they will need next."""
        has_rate = self.traits.rate_limited or self.traits.rate_counts_calls
        if has_rate or not (self.slots and self.backlog.levels):
            return
        if self.suspended_until > self._clock.steady:
            return
        if not self.batching:
            yield from self._prefetch_for_plain(slots)
        elif not (self.traits.has_plain or self._shared.write_lock.exclusive):
            yield from self._prefetch_for_batches(self.batching.limit)

    def _prefetch_for_plain(self, slots: int) -> Iterator[Command]:
        write_lock, never_waits = self._shared.write_lock, self.pace.never_waits
        # SQLite works in this process, so it can only overlap with handlers that wait.
        if write_lock.exclusive and (never_waits or write_lock.rest):
            self.buffer.low_water = -1
            return
        ahead = self._ahead(slots)
        self.buffer.low_water = ahead // 2
        held, overtaken = self.buffer.first_below(self.unclaimed_top(), within=1)
        if ahead and not overtaken and held <= (ahead if never_waits else ahead // 2):
            yield from self._fill(ahead)

    def _prefetch_for_batches(self, size: int) -> Iterator[Command]:
        self.buffer.low_water = 0
        last = self._last_claimed
        if last and self.buffer.is_below(last, self.unclaimed_top()):
            # Behind a slow handler, urgent work is better left for whichever worker is free first.
            is_quick = self.pace.quick(1, within=QUICK_HANDLER)
            if is_quick and self.backlog.strict and not (last.order_key or self.has_overtaker):
                in_hand, _ = self.buffer.first_below(self.unclaimed_top(), within=size)
                yield from self._overtake(last, size - in_hand, -inf)
        else:
            yield from self._claim_next_batches(size)

    def _claim_next_batches(self, size: int) -> Iterator[Command]:
        """Behind a slow batch rows would only wait, unless claiming them is slow too."""
        seconds = self.claimer.seconds
        is_quick = self.pace.quick(size, within=max(SLOW_BATCH, 3 * seconds))
        if is_quick and (not self.buffer or self.pace.quick(len(self.buffer), within=seconds)):
            yield from self._fill(self.prefetch_size(1, 1) - len(self.buffer))

    def prefetch_size(self, free_slots: int, slots: int) -> int:
        """Give how many rows the buffer should hold."""
        starting = self.needed(free_slots)
        if self.traits.rate_limited or self.traits.rate_counts_calls:
            return starting
        if self.traits.has_plain:
            return max(starting, free_slots + self._ahead(slots))
        reach = REACH if self._shared.write_lock.exclusive else OVERLAPPING_REACH
        return starting * (1 + self._ahead(reach) // starting)

    def _ahead(self, slots: int) -> int:
        return min(self.pace.ahead(slots), self.claimer.most_ahead)

    def _overtake(self, overtaken: Row, wanted: int, above: float) -> Iterator[Command]:
        """Claim urgent rows, and put them ahead of those in hand, which stay claimed."""
        self.pace.interrupted()
        yield from self._claim(wanted, wanted, max(above, self.urgency(overtaken)))
        if rows := self._screened():
            self._filled_at, self._overtaker = self._clock.steady, rows[0]
            self.buffer.merge(rows)

    def _fill(self, wanted: int, above: float = -inf) -> Iterator[Command]:
        yield from self._claim(wanted, 0 if self.buffer else 1, above)
        rows = self.claimer.rows
        if above == -inf and wanted > 0:
            self.backlog_priority = rows[-1].priority if len(rows) >= wanted else None
        self._publish()

    def _claim(self, wanted: int, least: int, above: float) -> Iterator[Command]:
        if wanted <= 0 or not self._shared.write_lock.request():
            return
        yield from self.claimer.claim(wanted, least, above, self._shared.room_for_claim())
        if self._may_claim_successors():
            yield from self.claimer.claim_successors(wanted, above)
        self._clock.wake_in(0.01 if self.claimer.rows or not self.claimer.granted else 0)

    def _may_claim_successors(self) -> bool:
        """They keep their order only if one batch runs at a time."""
        rules = self.traits.rules
        in_turn = rules and (self._shared.write_lock.exclusive or not rules.concurrent)
        return bool(in_turn) and not (self.traits.has_plain or self.traits.rate_limited)

    def _publish(self) -> None:
        if rows := self._screened():
            self._filled_at, self._last_claimed = self._clock.steady, rows[-1]
            last = self.buffer.last()
            if last and last.priority < rows[0].priority and self.backlog.strict:
                self._overtaker = rows[0]  # A peek has found it before its notification came.
                self.buffer.merge(rows)
            else:
                self.buffer.append(rows)
            self._note_held_bytes()

    def _screened(self) -> list[Row]:
        """Take over the rows that have been claimed, and set the suspects among them aside."""
        rows, self.claimer.rows = self.claimer.rows, []
        if not rows:
            return rows
        self._order.served(self.name, message_count(rows))
        self._mean_size = sum(map(len, map(attrgetter("body"), rows))) // len(rows)
        if any(map(attrgetter("crashes"), rows)):
            self._shared.suspects.waiting.extend(
                Suspect(self._pool, self.name, row) for row in rows if row.crashes >= SUSPECT_AFTER
            )
            rows = [row for row in rows if row.crashes < SUSPECT_AFTER]
        return self.lists.admit(rows) if self.lists else rows

    def _note_held_bytes(self) -> None:
        buffers = {self.buffer, *(slot.buffer for slot in self.slots)}
        held = sum(map(len, buffers)) + sum([len(slot.rows) for slot in self.slots])
        self._shared.held_bytes[self] = held * self._mean_size
