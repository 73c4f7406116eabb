"""A queue that runs one batch at a time, whose commit takes the next claim along.

The scheduler plans the claim and leaves it in the buffer. The slot takes it when it commits, and
reports the rows. If the claim fails or is never sent, the slot runs out of rows and ends, and the
loop claims for itself.
"""

from collections.abc import Iterator

from ferryq.model.claims import NextClaim
from ferryq.model.rows import Row, message_count
from ferryq.policy.scheduler.commands import Command
from ferryq.policy.scheduler.pool_queue import PoolQueue
from ferryq.policy.scheduler.slot import Slot

# A larger batch keeps its server process busy, and gains a fifth if another claims beside it.
LARGEST_BATCH_WITH_CLAIM = 250


class SerialQueue(PoolQueue):
    """Has one claim on its way at most, and meanwhile claims only more urgent rows."""

    _awaited: NextClaim | None = None
    _is_out_of_turn = False
    """Whether rows have been released that must run before those of the awaited claim."""

    # Events

    def claimed_with_commit(self, rows: list[Row]) -> None:
        claim, self._awaited = self._awaited, None
        assert claim
        if self._is_out_of_turn:
            self._order.served(self.name, message_count(rows))  # which a release takes back
            self.release(rows)
        else:
            self.claimer.claimed_late(claim, rows)
            self._publish()

    def vacated(self, slot: Slot) -> None:
        super().vacated(slot)
        self._awaited = None
        self.buffer.take_next_claim()

    def flush(self) -> None:
        super().flush()
        self._give_up_claim()

    def release(self, rows: list[Row]) -> None:
        super().release(rows)
        if rows:
            self._give_up_claim()

    def _give_up_claim(self) -> None:
        self._is_out_of_turn = True
        if self.buffer.take_next_claim():
            self._awaited = None

    # Commands

    def _claim_next_batches(self, size: int) -> Iterator[Command]:
        if self._awaited:
            return
        # The later messages of an order key take a second claim, which depends on the first.
        if size > LARGEST_BATCH_WITH_CLAIM or (self._last_claimed and self._last_claimed.order_key):
            yield from super()._claim_next_batches(size)
            return
        # The slot runs one more batch while the loop takes in the rows.
        self.buffer.low_water = size
        if len(self.buffer) <= size:
            wanted, room = self.prefetch_size(1, 1), self._shared.room_for_claim()
            if claim := (yield from self.claimer.plan_next_claim(wanted, room)):
                self._awaited, self._is_out_of_turn = claim, False
                self.buffer.leave_next_claim(claim)
            else:
                yield from super()._claim_next_batches(size)
