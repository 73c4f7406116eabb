"""Taking turns at SQLite's one write lock, which by itself lets a busy writer starve the rest.

Processes say what they want in a small shared file. Every wish is a moment at which it lapses, so
one that is killed or frozen while waiting holds nobody up. None of it affects correctness.
"""

import mmap
import os
from pathlib import Path
from time import sleep, time

SENDER_WAITS, WORKER_WAITS, RESTS_UNTIL, BUSY_SINCE, BUSY_EXCESS, LAST_FREED, LISTENERS = range(7)
SIZE = 8 * 8

WISH_LASTS = 0.01
WORKERS_TURN = 0.02
LONGEST_COURTESY = 0.005
# The application's own connections know no turnstile: they retry up to 100 ms apart.
REST = 0.105
LONGEST_BUSY = 1.2


class Turnstile:
    def __init__(self, path: Path, mode: int) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        try:
            if os.fstat(descriptor).st_size < SIZE:
                os.fchmod(descriptor, mode)
                # Really allocated now, or a full disk would later kill us with SIGBUS.
                os.write(descriptor, bytes(SIZE))
            self.board = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")
        finally:
            os.close(descriptor)

    def wait(self, waited: float, *, as_worker: bool) -> None:
        """Ask for the lock, and pause before trying for it again."""
        self.board[WORKER_WAITS if as_worker else SENDER_WAITS] = time() + WISH_LASTS
        sleep(min(0.00005 + waited / 10, 0.002))

    def admitted(self, *, as_worker: bool) -> None:
        self.board[WORKER_WAITS if as_worker else SENDER_WAITS] = 0

    def let_others_in(self) -> None:
        patience = time() + LONGEST_COURTESY
        while (self._wished(SENDER_WAITS) or self._wished(WORKER_WAITS)) and time() < patience:
            sleep(0.00005)

    def wanted(self, held_since: float) -> bool:
        """Whether a worker should give up the lock that it holds."""
        now = time()
        return (
            self._wished(SENDER_WAITS)
            or (self._wished(WORKER_WAITS) and now - held_since > WORKERS_TURN)
            or now - self.board[BUSY_SINCE] > LONGEST_BUSY
        )

    def worker_entered(self, now: float) -> None:
        board = self.board
        free_for = now - board[LAST_FREED]
        board[BUSY_EXCESS] -= free_for
        # A lock that is free half of the time lets a retrying connection in soon enough.
        if board[BUSY_EXCESS] <= 0 or not 0 <= free_for < REST:
            board[BUSY_SINCE], board[BUSY_EXCESS] = now, 0

    def worker_left(self, held_since: float) -> None:
        board, now = self.board, time()
        board[LAST_FREED] = now
        board[BUSY_EXCESS] += now - held_since
        if now - board[BUSY_SINCE] > LONGEST_BUSY:
            board[RESTS_UNTIL] = board[BUSY_SINCE] = now + REST
            board[BUSY_EXCESS] = 0

    def rest(self) -> float:
        left = self.board[RESTS_UNTIL] - time()
        return left if 0 < left <= REST else 0.0

    def _wished(self, wish: int) -> bool:
        return 0 < self.board[wish] - time() <= WISH_LASTS
