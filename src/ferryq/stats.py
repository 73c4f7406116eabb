"""What a queue holds right now."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ferryq.policy import priority
from ferryq.storage import counting
from ferryq.storage.counting import BlockedKey
from ferryq.storage.link import Link
from ferryq.storage.store import Store

STATES = ("ready", "delayed", "running", "dead")


@dataclass(frozen=True)
class Counts:
    ready: int = 0
    delayed: int = 0
    running: int = 0
    dead: int = 0
    oldest_age: float | None = field(default=None, compare=False)
    """For how many seconds the oldest ready or running message has waited to be handled."""


def _total(counts: Iterable[Counts]) -> dict[str, Any]:
    parts = list(counts)
    ages = [part.oldest_age for part in parts if part.oldest_age is not None]
    sums = {state: sum(getattr(part, state) for part in parts) for state in STATES}
    return sums | {"oldest_age": max(ages, default=None)}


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
    estimated: bool = False
    """Whether there were too many messages to count, so that the large figures are estimates."""

    @property
    def backlog(self) -> int:
        """The work that more workers could share: what is running, or ready and not paused."""
        held_back = sum(it.ready for level, it in self.by_priority.items() if level in self.paused)
        return self.ready + self.running - held_back

    @classmethod
    def of(
        cls,
        counts: Counter[tuple[str, int]],
        paused: frozenset[int],
        keys: list[BlockedKey],
        ages: dict[int, float],
        estimated: bool,
    ) -> "Stats":
        by_priority = ByPriority()
        for level in sorted({level for _, level in +counts}, reverse=True):
            ready, delayed, running, dead = (counts[state, level] for state in STATES)
            by_priority[level] = Counts(ready, delayed, running, dead, ages.get(level))
        return cls(
            **_total(by_priority.values()),
            by_priority=by_priority,
            paused=paused,
            blocked_keys=keys,
            estimated=estimated,
        )


def read(store: Store, link: Link, queues: list[str]) -> dict[str, Stats]:
    """Blocked keys take queries of their own, so they are looked for only in a single queue."""
    declarations = store.catalog.current(link)
    tallies, now = store.census(link, queues), link.database.now()
    return {
        queue: Stats.of(
            tally.counts,
            declarations[queue].paused,
            counting.blocked_keys(link, queue) if len(queues) == 1 else [],
            {level: max(0.0, now - since) for level, since in tally.oldest.items()},
            tally.estimated,
        )
        for queue, tally in tallies.items()
    }
