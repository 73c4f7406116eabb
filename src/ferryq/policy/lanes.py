"""Which of one queue's ready messages to claim next.

Ready messages lie in lanes, one for each priority and tenant, in send order. A survey tells which
priorities have any. From that a plan says how many to take from which lane: by strict priority,
by weights or by age, and within a priority tenant by tenant.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from math import ceil
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeVar

from ferryq.policy.priority import BANDS, band
from ferryq.policy.shares import Shares

FindTenants = Callable[[int, str, int], list[str]]
"""Given a priority, the first name to consider and a limit: the tenants with ready messages."""


class Head(NamedTuple):
    """One of the first ready messages of a priority."""

    priority: int
    seq: int
    ready_at: float
    tenanted: bool


class Take(NamedTuple):
    priority: int
    tenant: str
    after: int
    limit: int


class Claimed(Protocol):
    seq: int
    priority: int
    tenant: str
    ready_at: float
    parts: int | None


C = TypeVar("C", bound=Claimed)


@dataclass
class Level:
    tenanted: bool = False
    ready_at: list[float] = field(default_factory=list)
    last_ready_at: float | None = None
    """That of the last message claimed, which stands in once the surveyed ones are gone."""

    def waited(self, now: float) -> float:
        return now - min(self.ready_at, default=self.last_ready_at or now)


class Lanes:
    def __init__(self, aging: float | None, weights: Mapping[str, float] | None) -> None:
        self.levels: dict[int, Level] = {}
        self._aging = aging
        self._shares = Shares(weights) if weights else None
        # Claims resume where the last one ended, past rows that are deleted but not yet vacuumed.
        # Each survey starts from the beginning, so that this hides nothing for long.
        self._positions: dict[int, int] = {}
        self._next_tenant: dict[int, str] = {}
        self._had_a_turn: set[int] = set()
        self._depth = 1
        self._per_row = dict.fromkeys(BANDS, 1.0)
        """Messages in each row of a band's last claim: a session is one row."""
        self.strict = not (aging or weights)
        """Whether a claim comes in order of priority."""

    def survey_depth(self, wanted: int) -> int:
        """How many messages of each priority the next survey should look at."""
        if self._aging:
            self._depth = min(wanted, max(8, 600 // max(1, len(self.levels))))
        return self._depth

    def surveyed(self, heads: Iterable[Head]) -> None:
        levels: dict[int, Level] = {}
        for head in heads:
            if head.priority not in levels:
                levels[head.priority] = Level(head.tenanted)
                self._positions[head.priority] = head.seq - 1
            levels[head.priority].ready_at.append(head.ready_at)
        self._had_a_turn &= self.levels.keys()
        self.levels = levels

    def arrived(self, priority: int, *, from_start: bool = False) -> None:
        if from_start:
            self._positions.pop(priority, None)
        if priority not in self.levels:
            self.levels[priority] = Level()
            self._had_a_turn.discard(priority)

    @property
    def newcomer(self) -> int | None:
        """The highest priority that has had no turn since it came."""
        return max(self.levels.keys() - self._had_a_turn, default=None)

    def returned(self, rows: Sequence[Claimed]) -> None:
        for row in rows:
            self.arrived(row.priority)
            if row.seq <= self._positions.get(row.priority, 0):
                self._positions[row.priority] = row.seq - 1
            if self._shares:
                self._shares.spend(band(row.priority), -(row.parts or 1))

    def effective(self, priority: int, ready_at: float, now: float) -> int:
        """A priority, with the points gained by waiting."""
        return priority + int(max(0.0, now - ready_at) // self._aging) if self._aging else priority

    def urgency(self, priority: int, now: float) -> int:
        return self.effective(priority, min(self.levels[priority].ready_at, default=now), now)

    def top(self, now: float) -> int:
        """The urgency of the most urgent ready message."""
        if not self._aging:
            return max(self.levels)
        return max(self.urgency(priority, now) for priority in self.levels)

    def plan(self, wanted: int, above: float, now: float, tenants: FindTenants) -> list[Take]:
        """Takes to try in order, until `wanted` messages more urgent than `above` are claimed."""
        urgency = {priority: self.urgency(priority, now) for priority in self.levels}
        order = sorted((p for p in urgency if urgency[p] > above), key=lambda p: (-urgency[p], p))
        portions: Mapping[int, int]
        if self._shares and order:
            portions = self._by_weight(self._shares, order, wanted)
        elif self._aging and len(order) > 1:
            portions = self._by_age(order, wanted, now)
        else:
            portions = dict.fromkeys(order, wanted)
        takes: list[Take] = []
        for priority, limit in portions.items():
            if not self.levels[priority].tenanted:
                takes.append(Take(priority, "", self._positions.get(priority, 0), limit))
            elif turns := self._by_tenant(priority, limit, tenants):
                takes += turns
                if not self._shares:
                    break  # the turns may not empty this priority, so no lower one can follow
            else:
                del self.levels[priority]
        return takes

    def claimed(self, takes: list[Take], rows: list[C], wanted: int, now: float) -> list[C]:
        """Learn from what a plan brought, and put it in the order in which it should run."""
        rows.sort(key=attrgetter("seq"))
        rows.sort(key=attrgetter("priority"), reverse=True)
        counts = Counter(map(attrgetter("priority"), rows))
        self._had_a_turn.update(counts)
        for priority, end in zip(counts, accumulate(counts.values()), strict=True):
            self._positions[priority] = rows[end - 1].seq
            del self.levels[priority].ready_at[: counts[priority]]
            self.levels[priority].last_ready_at = rows[end - 1].ready_at
            if self._shares:
                taken = rows[end - counts[priority] : end]
                messages = sum(row.parts or 1 for row in taken)
                self._shares.spend(band(priority), messages)
                self._per_row[band(priority)] = messages / len(taken)
        if any(self.levels[take.priority].tenanted for take in takes):
            rows = _tenant_by_tenant(rows, takes)
        for priority, limit in {take.priority: take.limit for take in takes}.items():
            level = self.levels[priority]
            if counts[priority] < min(wanted, 1 if level.tenanted else limit):
                del self.levels[priority]
            wanted -= counts[priority]
        if self._aging:
            rows.sort(key=lambda row: (-self.effective(row.priority, row.ready_at, now), row.seq))
        if self._shares and len(counts) > 1:
            rows = _in_proportion(rows, self._shares, self._per_row)
        return rows

    def _by_weight(self, shares: Shares[str], order: list[int], wanted: int) -> dict[int, int]:
        leaders: dict[str, int] = {}
        for priority in order:
            leaders.setdefault(band(priority), priority)
        parts = shares.divide(wanted, list(leaders))
        return {leaders[name]: ceil(n / self._per_row[name]) for name, n in parts.items() if n}

    def _by_age(self, order: list[int], wanted: int, now: float) -> Counter[int]:
        """Merge the surveyed heads, as far as it is certain what comes next."""

        def line(priority: int) -> list[tuple[int, float, int]]:
            # An old message pulls along a younger one, such as a retry, that stands before it.
            times = list(accumulate(reversed(self.levels[priority].ready_at or [now]), min))
            return [(-self.effective(priority, at, now), at, priority) for at in reversed(times)]

        portions: Counter[int] = Counter()
        for _, _, priority in islice(heapq.merge(*map(line, order)), wanted):
            portions[priority] += 1
            if portions[priority] == self._depth:
                break
        return portions

    def _by_tenant(self, priority: int, limit: int, find: FindTenants) -> list[Take]:
        start = self._next_tenant.get(priority, "")
        tenants = find(priority, start, limit)
        if start and len(tenants) < limit:
            tenants = list(dict.fromkeys(tenants + find(priority, "", limit - len(tenants))))
        if not tenants:
            return []
        each, spare = divmod(limit, len(tenants))
        # The least name that sorts after the last tenant to get a message.
        self._next_tenant[priority] = tenants[spare - 1] + "\x01"
        return [Take(priority, name, 0, each + (n < spare)) for n, name in enumerate(tenants)]

    @property
    def needs_fresh_survey(self) -> bool:
        """Ages can only be compared between the messages that are now at the heads."""
        return bool(self._aging) and len(self.levels) > 1


def _tenant_by_tenant(rows: list[C], takes: list[Take]) -> list[C]:
    turns = {take[:2]: count(place, len(takes)) for place, take in enumerate(takes)}
    return sorted(rows, key=lambda row: (-row.priority, next(turns[row.priority, row.tenant])))


def _in_proportion(rows: list[C], shares: Shares[str], per_row: Mapping[str, float]) -> list[C]:
    """Mixed, so that the weights hold over any stretch of a long claim."""
    steps = {name: per_row[name] / shares.weight(name) for name in BANDS}
    turns = {name: count(step / 2, step) for name, step in steps.items()}
    return sorted(rows, key=lambda row: next(turns[band(row.priority)]))
