"""What all of one process's connections to a SQLite file have in common."""

import os
import sqlite3
from collections.abc import Iterable
from time import monotonic, time

from ferryq.errors import StorageError
from ferryq.storage.notifications import Notification
from ferryq.storage.sqlite.directory import Directory
from ferryq.storage.sqlite.wal import Checkpointer

FileId = tuple[int, int]
FINE_TICK, TICK = 0.05, 2.0
"""The longest step of file times that have fractions of a second, and of those that have none."""
CHECK_HOLDS = 0.001


def file_id(path: str) -> FileId | None:
    """Give the device and inode of the file at `path`, or None if there is none."""
    try:
        file = os.stat(path)
    except OSError:
        return None
    return file.st_dev, file.st_ino


class SqliteFile:
    """A database file, its write-ahead log and its directory, from first use until closing.

    SQLite goes on writing to a deleted file without a word, so the file and its log are checked
    before every use. They are checked again after a commit, unless that came at once.
    """

    def __init__(self, path: str, *, creates: bool) -> None:
        self.path, self.log_path = path, f"{path}-wal"
        self.directory = Directory(path, creates=creates)
        self.id: FileId | None = None
        """It is set once this process has found the schema in the file."""
        self.expecting_commit = False
        """A sender has notified from within a transaction that it has yet to commit."""
        self._checkpointer = Checkpointer(path)
        self._lost = False
        self._folder = os.path.dirname(path)
        self._folder_seen: object = None
        self._checked_until = 0.0

    def check(self) -> None:
        """Raise StorageError if the path no longer leads to this file."""
        self._checked_until = 0.0
        if self._lost or (self.id and self.id != file_id(self.path)):
            raise StorageError(
                f"{self.path} or its -wal file was deleted or replaced while this process was "
                "using it, so nothing more can be stored; restart the process"
            )

    def check_with_log(self, log_id: FileId | None) -> None:
        """Check the file and its log, if their folder has changed. A look slows the log's sync."""
        try:
            folder = os.stat(self._folder)
        except OSError:
            folder = None
        seen = folder and (log_id, folder.st_ino, folder.st_ctime_ns)
        if not seen or seen != self._folder_seen:
            looked_at, self._folder_seen = time(), None
            if log_id and log_id != file_id(self.log_path):
                self._lost = True
            self.check()
            # Another change in the same tick of the file system's clock would leave no trace.
            tick = FINE_TICK if folder and folder.st_ctime % 1 else TICK
            if folder and looked_at - folder.st_ctime > tick:
                self._folder_seen = seen
        self._checked_until = monotonic() + CHECK_HOLDS

    def after_commit(
        self,
        driver: sqlite3.Connection,
        log_id: FileId | None,
        notifications: Iterable[Notification],
        *,
        by_worker: bool,
    ) -> None:
        """Check that a commit went to the real log, and then tell the listeners."""
        now = monotonic()
        if log_id and now > self._checked_until:
            self.check_with_log(log_id)
        if notifications:
            self.directory.notifier.notify(notifications)
        if now > self._checkpointer.due_at:
            self._checkpointer.look(driver, by_worker=by_worker)
