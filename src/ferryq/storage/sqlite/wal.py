"""Keeping the write-ahead log short, without SQLite's automatic checkpoints.

Before SQLite 3.51.3 a checkpoint that races a write can corrupt the file. So one connection holds
the write lock while another checkpoints.
"""

import os
import sqlite3
from contextlib import closing, suppress
from time import monotonic

from ferryq.model.limits import MIB
from ferryq.storage.sqlite.driver import run

CHECKPOINT_AT = 4 * MIB
# A worker writes the same pages again and again, and a checkpoint copies each only once.
WORKERS_CHECKPOINT_AT = 12 * MIB
# Room to spare, because syncing a file that grows costs twice as much as overwriting one.
TRUNCATE_TO = 20 * MIB
LOOK_EVERY = 0.003
HEADER, FRAME_HEADER = 32, 24


class Checkpointer:
    """Copies the log into the database file whenever the log has grown long."""

    def __init__(self, database: str) -> None:
        self._database = database
        self.due_at = 0.0
        """When the next commit should be followed by a look."""
        self._stretch = 1.0
        """How far past its size the log may grow, while readers keep it from being reused."""

    def look(self, connection: sqlite3.Connection, *, by_worker: bool) -> None:
        """Checkpoint if the log is long, using a connection that has no transaction open."""
        self.due_at = monotonic() + LOOK_EVERY
        size = WORKERS_CHECKPOINT_AT if by_worker else CHECKPOINT_AT
        with suppress(OSError, sqlite3.Error):  # The next look tries again.
            if not self._reaches(size):
                self._stretch = 1.0
            elif self._reaches(int(size * self._stretch)):
                self._checkpoint(connection)

    def _reaches(self, size: int) -> bool:
        """The file is reused from its start, and the frames in use carry its header's salt."""
        descriptor = os.open(f"{self._database}-wal", os.O_RDONLY)  # SQLite holds no locks on it
        try:
            header = os.pread(descriptor, HEADER, 0)
            frame = FRAME_HEADER + int.from_bytes(header[8:12])
            found = os.pread(descriptor, FRAME_HEADER, HEADER + size // frame * frame)
        finally:
            os.close(descriptor)
        return bool(found) and found[8:16] == header[16:24]

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        holder = run(connection, "begin immediate -- to checkpoint")
        try:
            with closing(sqlite3.connect(self._database, timeout=0)) as second:
                second.execute("pragma checkpoint_fullfsync = on")
                [(_, written, copied)] = second.execute("pragma wal_checkpoint(passive)")
        finally:
            holder.execute("rollback -- after a checkpoint")
        if copied < written:  # A reader is in the way, but most are gone in a moment.
            self._stretch *= 1.06
