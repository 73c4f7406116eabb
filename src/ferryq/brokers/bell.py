"""One bell for the database's rings and the broker's arrivals."""

import os
from collections.abc import Callable
from contextlib import suppress
from io import FileIO

from ferryq.storage.rings import Bell, Ring


class Arrivals:
    """A pipe that consumers' threads write to, so that a sleeping worker wakes."""

    def __init__(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        os.set_blocking(write_end, False)
        self._reader, self._writer = FileIO(read_end, "r"), FileIO(write_end, "w")

    def announce(self) -> None:
        with suppress(ValueError):  # closed
            self._writer.write(b".")

    def happened(self) -> bool:
        return bool(self._reader.read(4096))

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class BrokerBell:
    """`collect` is given the database's rings, and gives all that the worker should hear."""

    def __init__(
        self, bell: Bell, arrivals: Arrivals, collect: Callable[[list[Ring]], list[Ring]]
    ) -> None:
        self._bell, self._arrivals, self._collect = bell, arrivals, collect
        self.patience, self.close = bell.patience, bell.close

    def filenos(self) -> list[int]:
        return [*self._bell.filenos(), self._arrivals.fileno()]

    def hear(self) -> list[Ring]:
        return self._collect(self._bell.hear())
