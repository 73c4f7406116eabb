"""A pipe that any thread writes to, so that one which sleeps in `poll` wakes."""

import os
from contextlib import suppress
from io import FileIO


class WakePipe:
    def __init__(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        os.set_blocking(write_end, False)
        self._reader, self._writer = FileIO(read_end, "r"), FileIO(write_end, "w")

    def wake(self) -> None:
        with suppress(ValueError):  # closed, and a thread that was left behind is late
            self._writer.write(b".")

    def was_woken(self) -> bool:
        return bool(self._reader.read(4096))

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
