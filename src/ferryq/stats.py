"""What a queue holds right now."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ferryq.policy import priority
from ferryq.storage.counting import BlockedKey


@dataclass(frozen=True)
class Counts:
    ready: int = 0
    delayed: int = 0
    running: int = 0
    dead: int = 0


def _total(counts: Iterable[Counts]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(vars(each))
    return total


class ByPriority(dict[int, Counts]):
    """Holds the levels that have messages. Any other level, or a band's name, can be looked up."""

    def __missing__(self, key: priority.Priority) -> Counts:
        return Counts(**_total(self[level] for level in priority.levels(key) if level in self))


@dataclass(frozen=True)
class Stats(Counts):
    by_priority: ByPriority = field(default_factory=ByPriority)
    paused: frozenset[int] = field(default=frozenset(), repr=False)
    """The priorities that are paused."""
    blocked_keys: list[BlockedKey] = field(default_factory=list)
    """The order keys with the longest lines, and what each is waiting for."""

    @classmethod
    def of(
        cls, counts: Counter[tuple[str, int]], paused: frozenset[int], keys: list[BlockedKey]
    ) -> "Stats":
        by_priority = ByPriority()
        for level in sorted({level for _, level in +counts}, reverse=True):
            by_priority[level] = Counts(**{state: counts[state, level] for state in vars(Counts())})
        totals = _total(by_priority.values())
        return cls(**totals, by_priority=by_priority, paused=paused, blocked_keys=keys)
