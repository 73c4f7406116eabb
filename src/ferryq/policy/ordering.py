"""Which of its queues a pool serves next."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

from ferryq.policy.shares import Shares

LONGEST_TURN = 100

Rank = tuple[int, int]
"""A queue's place in its pool, then a priority. The greater runs first."""


class QueueOrder:
    """Earlier queues first if `strict`, in proportion if weighted, else by priority."""

    def __init__(
        self, queues: Sequence[str], weights: Mapping[str, float] | None, *, strict: bool
    ) -> None:
        self._places = {name: -n for n, name in enumerate(queues)} if strict and not weights else {}
        self._shares = Shares(weights) if weights else None
        self._served: dict[str, int] = {}
        self._turns = count(1)
        self.binding = strict or bool(weights)
        """Whether later queues must wait while the chosen one is busy."""

    def place(self, queue: str) -> int:
        return self._places.get(queue, 0)

    def arrange(self, tops: Mapping[str, int], holding: Callable[[str], bool]) -> list[str]:
        """The queues that have work, given each one's top priority, best first."""
        if shares := self._shares:
            shares.contend(list(tops))
            # What a queue holds was counted against its share when it was claimed.
            return sorted(tops, key=lambda queue: (not holding(queue), shares.used(queue)))
        return sorted(
            tops, key=lambda queue: (-self.place(queue), -tops[queue], self._served.get(queue, 0))
        )

    def portion(self, queue: str, wanted: int, least: int, contenders: Sequence[str]) -> int:
        """Weighted turns are short, so that the shares hold over short stretches too.

        `least` is what fills a batch or the free slots.
        """
        if not self._shares:
            return wanted
        if len(contenders) > 1:
            wanted = min(wanted, max(least, LONGEST_TURN))
        heaviest = max(map(self._shares.weight, contenders))
        return max(1, round(wanted * self._shares.weight(queue) / heaviest))

    def served(self, queue: str, messages: int) -> None:
        self._served[queue] = next(self._turns)
        if self._shares:
            self._shares.spend(queue, messages)
