"""One use of a slot: it takes rows from its feed's buffer for as long as it may."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic

from ferryq.worker.feed import Feed


class Run(ABC):
    batch_id: str | None = None

    def __init__(self, feed: Feed, ended: Callable[["Run"], None]) -> None:
        self.feed, self.desk = feed, feed.desk
        self.started_at = monotonic()
        self.held_bytes = 0
        self.abandoned = False
        """Its slot has been given to another, and what it does from here on counts for nothing."""
        self._ended = ended

    @property
    def age(self) -> float:
        return monotonic() - self.started_at

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def watch(self) -> None:
        """On the dispatcher's thread: collect what is finished, and enforce the timeout."""

    @abstractmethod
    def abandon(self) -> None:
        """On the dispatcher's thread, when the grace period is over."""

    def end(self) -> None:
        self.desk.later(lambda: self._ended(self))
