"""One bell for the database's rings and the broker's arrivals."""

from collections.abc import Callable

from ferryq.storage.rings import Bell, Ring
from ferryq.storage.wake_pipe import WakePipe


class BrokerBell:
    """`collect` is given the database's rings, and gives all that the worker should hear."""

    def __init__(
        self, bell: Bell, arrivals: WakePipe, collect: Callable[[list[Ring]], list[Ring]]
    ) -> None:
        self._bell, self._arrivals, self._collect = bell, arrivals, collect
        self.patience, self.close = bell.patience, bell.close

    def filenos(self) -> list[int]:
        return [*self._bell.filenos(), self._arrivals.fileno()]

    def hear(self) -> list[Ring]:
        return self._collect(self._bell.hear())
