"""A socket that any thread writes to, so that one which waits for it wakes."""

import socket
from contextlib import suppress


class WakePipe:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def wake(self) -> None:
        # It is full if many wake-ups are waiting, and closed if a thread that was left is late.
        with suppress(OSError):
            self._writer.send(b".")

    def was_woken(self) -> bool:
        try:
            return bool(self._reader.recv(4096))
        except BlockingIOError:
            return False

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
