"""How many slots or processes a backlog deserves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

NO_TARGET = 1e9


class Wait(NamedTuple):
    seconds: float
    target: float | None


def worst(waits: Iterable[Wait]) -> Wait | None:
    """The wait that is nearest its target, or else the longest."""
    return max(waits, key=lambda wait: wait.seconds / (wait.target or NO_TARGET), default=None)


@dataclass(frozen=True)
class Demand:
    busy: int
    """How many are working now."""
    waited: float | None
    """How long the oldest ready message has waited, or None with no backlog."""
    target: float | None = None


class Scaler:
    """Grows quickly while work waits, and shrinks only after a quiet spell, so it cannot flap."""

    def __init__(self, least: int, most: int, *, step: float = 0.1, quiet: float = 5.0) -> None:
        self.size = self._least = least
        self._most, self._step, self._quiet = most, step, quiet
        self._grown_at = self._watched_since = float("-inf")
        self._peak = 0

    def resize(self, demand: Demand, now: float) -> int:
        if demand.waited is not None and demand.busy >= self.size:
            self._grow(demand.waited, demand.target, now)
            self._watched_since, self._peak = now, 0
        else:
            self._peak = max(self._peak, demand.busy, demand.waited is not None)
            if now - self._watched_since >= self._quiet:
                self.size = max(self._least, min(self.size, self._peak))
                self._watched_since, self._peak = now, 0
        return self.size

    def _grow(self, waited: float, target: float | None, now: float) -> None:
        if target is not None and waited >= target / 2:
            self.size = self._most
        elif not self.size or min(waited, now - self._grown_at) >= self._step:
            self.size, self._grown_at = min(self._most, max(1, 2 * self.size)), now
