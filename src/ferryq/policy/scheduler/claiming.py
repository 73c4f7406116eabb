"""The steps by which one queue's prefetch buffer is filled."""

from collections.abc import Generator, Iterator
from itertools import starmap
from math import inf
from operator import attrgetter

from ferryq.model.claims import Head, NextClaim, Take
from ferryq.model.places import Seating
from ferryq.model.rows import Row, message_count
from ferryq.policy.scheduler.backlog import Backlog
from ferryq.policy.scheduler.commands import (
    AdjustPermits,
    Claim,
    ClaimSuccessors,
    Command,
    FindTenants,
    Peek,
    Reserve,
)
from ferryq.policy.scheduler.peeking import PeekTimer
from ferryq.policy.scheduler.plans import QueueTraits
from ferryq.policy.scheduler.shared import Clock
from ferryq.policy.sizing import MOST_AHEAD

PEEK_WHILE_CLAIMING = 0.05
SHORTEST_PERMIT_WAIT = 0.01


class Claimer:
    """Knows what one pool may claim of one queue, and collects the rows of several claims."""

    def __init__(
        self,
        pool: str,
        traits: QueueTraits,
        backlog: Backlog,
        allowed: frozenset[int],
        clock: Clock,
    ) -> None:
        self.backlog, self.peeks = backlog, PeekTimer()
        self.allowed = allowed
        """The priorities that the pool serves, less those that are paused."""
        self.rows: list[Row] = []
        """Claimed, and kept from the slots until they are all in order."""
        self.seconds = 0.0
        """How long the latest claims took together."""
        self.most_ahead = MOST_AHEAD
        self.granted = 0
        """How many rows the rate limit and the source allowed the latest claim."""
        self.seating = Seating()
        """How the rows of the next claim are to hold places, if the queue has limits."""
        self._key, self._traits, self._clock = (pool, traits.name), traits, clock
        self._room = 0
        self._next_permit_at = -inf
        self._look_again_at = inf
        """When a tenant that was passed over may be below its limits again."""
        self._unverified = False
        """Whether a notification was taken at its word, with no peek to follow it yet."""
        self._has_claimed = False
        """Whether a row has been claimed since the last peek."""

    @property
    def idle(self) -> bool:
        return not (
            self.backlog.levels or self.peeks.stale or self.rows or self._look_again_at < inf
        )

    def can_claim(self) -> bool:
        """Whether something is known to be ready, and the rate limit has a permit for it."""
        if not self.backlog.levels:
            return False
        if (wait := self._next_permit_at - self._clock.database) > 0:
            self._clock.wake_in(max(wait, SHORTEST_PERMIT_WAIT))
        return wait <= 0

    # Events

    def notified(self, priority: int) -> None:
        """A priority that was empty is claimed first and peeked at after, to save a round trip."""
        now, backlog = self._clock.steady, self.backlog
        is_new = backlog.strict and priority not in backlog.levels
        trusted = is_new and not self.peeks.stale and not self.peeks.is_costly(now)
        backlog.arrived(priority, from_start=trusted)
        if trusted:
            self._unverified = True
            self.peeks.postpone(now)
        else:
            self.peeks.stale = True

    def peeked(self, heads: list[Head], seconds: float) -> None:
        self.backlog.peeked(heads)
        self.peeks.peeked(self._clock.steady, seconds)
        self._unverified = self._has_claimed = False

    def reserved(self, granted: int, next_permit_at: float, most_ahead: int) -> None:
        self.granted, self._next_permit_at, self.most_ahead = granted, next_permit_at, most_ahead

    def passed_over(self, until: float) -> None:
        self._look_again_at = min(self._look_again_at, until)
        self._wake_to_look_again()

    def place_freed(self) -> None:
        """Whatever was refused, or passed over, for lack of a place may now have one."""
        self.peeks.stale, self._next_permit_at, self._look_again_at = True, -inf, inf

    def look_again_if_due(self) -> None:
        if self._look_again_at <= self._clock.database:
            self.peeks.stale, self._look_again_at = True, inf
        self._wake_to_look_again()

    def _wake_to_look_again(self) -> None:
        self._clock.wake_in(max(self._look_again_at - self._clock.database, SHORTEST_PERMIT_WAIT))

    def claimed(self, claim: Claim, rows: list[Row]) -> None:
        self.rows += self.backlog.claimed(claim.takes, rows, claim.limit, self._clock.database)
        self._has_claimed |= bool(rows)
        if rows and self.seating.together:
            self.seating = Seating(together=True, joins=rows[0].claim)
        if len(rows) < claim.limit:
            self._room -= sum(map(len, map(attrgetter("body"), rows)))

    def claimed_late(self, claim: NextClaim, rows: list[Row]) -> None:
        """The same, for a claim that peeks and notifications may have passed on its way."""
        for take in claim.takes:
            self.backlog.arrived(take.priority)
        self.rows += self.backlog.claimed(claim.takes, rows, claim.limit, self._clock.database)
        self.peeks.stale |= len(rows) < claim.limit
        self.seconds = 0.0

    def claimed_successors(self, claim: ClaimSuccessors, rows: list[Row]) -> None:
        last = next(place for place, row in enumerate(self.rows) if row is claim.heads[-1])
        self.rows[last + 1 : last + 1] = rows

    # Commands

    def peek(self, wanted: int = 1) -> Peek:
        return Peek(*self._key, self.allowed, self.backlog.peek_depth(wanted))

    def claim(self, wanted: int, least: int, above: float, room: int) -> Iterator[Command]:
        """Claim up to `wanted` rows that are more urgent than `above`, into `rows`."""
        started_at, self._room = self._clock.steady, room
        if self._traits.limited and self.peeks.stale and not self.peeks.is_costly(started_at):
            yield self.peek(wanted)  # It may show that the next place should be another pool's.
        yield Reserve(*self._key, wanted, least, self.seating)
        granted, peeks, backlog = self.granted, self.peeks, self.backlog
        must_peek = peeks.due_at(0 if peeks.stale else PEEK_WHILE_CLAIMING) <= started_at
        has_peeked = False
        while (missing := granted - len(self.rows)) > 0 and self._room > 0:
            if must_peek or (backlog.compares_ages and not has_peeked):
                yield self.peek(missing)
                must_peek, has_peeked = False, True
            takes: list[Take] = []
            yield from self._plan(takes, missing, above)
            if not takes:
                break
            yield Claim(*self._key, takes, missing, self._room, self.seating)
            must_peek = backlog.compares_ages and granted - len(self.rows) < missing
        # Rows that a peek shows and no claim gets are locked, and another peek would show the same.
        ran_dry = self._has_claimed and not (has_peeked or backlog.levels)
        peeks.stale |= self._unverified or self._room <= 0 or ran_dry
        if self._traits.rate_limited and (extra := message_count(self.rows) - granted):
            yield AdjustPermits(*self._key, extra)
        if self.rows:
            self.seconds = self._clock.steady - started_at

    def plan_next_claim(self, wanted: int, room: int) -> Generator[Command, None, NextClaim | None]:
        """Plan a claim for a commit to carry, if that is possible with no look at tenants."""
        backlog, now = self.backlog, self._clock.steady
        if self.peeks.due_at(0 if self.peeks.stale else PEEK_WHILE_CLAIMING) <= now:
            yield self.peek(wanted)
        if not backlog.levels or any(level.tenanted for level in backlog.levels.values()):
            return None
        portions = backlog.portions(wanted, -inf, self._clock.database)
        return NextClaim(list(starmap(backlog.take, portions.items())), wanted, room)

    def _plan(self, takes: list[Take], wanted: int, above: float) -> Iterator[Command]:
        backlog = self.backlog
        for priority, limit in backlog.portions(wanted, above, self._clock.database).items():
            if not backlog.levels[priority].tenanted:
                takes.append(backlog.take(priority, limit))
                continue
            yield FindTenants(*self._key, priority, backlog.next_tenant(priority), limit)
            takes += (turns := backlog.take_by_tenant(priority, limit))
            if turns and not backlog.weighted:
                return  # The turns may not empty this priority, so no lower one can follow.

    def claim_successors(self, wanted: int, above: float) -> Iterator[Command]:
        """Let the later messages of order keys share a batch with their heads, if there is room."""
        rows = self.rows
        if not any(map(attrgetter("order_key"), rows)):
            return
        lowest = rows[-1].priority
        urgent = [row for row in rows if row.priority > lowest] if self.backlog.strict else []
        if _worth_following(urgent, wanted):
            rows, above = urgent, lowest
        elif self.backlog.levels or not _worth_following(rows, wanted):
            return
        heads = [row for row in rows if row.order_key]
        priorities = frozenset(priority for priority in self.allowed if priority > above)
        yield ClaimSuccessors(*self._key, heads, priorities, wanted - len(rows), self._room)


def _worth_following(rows: list[Row], wanted: int) -> bool:
    return (
        2 * len(rows) <= wanted
        and any(row.order_key for row in rows)
        and not any(row.crashes for row in rows)
    )
