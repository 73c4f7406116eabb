"""A small process that renews a worker's lease while the worker itself cannot.

One long C call holds the GIL and stalls every thread, yet the worker is alive and must keep its
messages. A worker that is dead or stopped by a signal must lose them. Only another process can
tell the two apart. This file is also that process's program, so it imports little until needed.
"""

import json
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress

SHORT_LEASE = 5.0


class Keeper:
    def __init__(self, location: str, worker: int, lease: float) -> None:
        import logging
        import subprocess

        self._process = None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # out of reach of the terminal's signals
            )
        except OSError as error:
            logging.getLogger("ferryq").warning("cannot start the lease keeper: %s", error)
        # Through the pipe, because other users can read a command line.
        path = [os.path.abspath(each) for each in (*sys.path, f"{__file__}/../../..")]
        self._tell(json.dumps([location, worker, lease, os.getpid(), path]).encode() + b"\n")

    def stand_down(self) -> None:
        """The worker has just renewed its own lease."""
        self._tell(b".")

    def _tell(self, words: bytes) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(words)
                os.set_blocking(self._process.stdin.fileno(), False)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _keep() -> None:
    location, worker, lease, parent, sys.path[:] = json.loads(sys.stdin.buffer.readline())
    renew = _renewer(location, worker, lease, parent) if lease < SHORT_LEASE else None
    while os.getppid() == parent:
        if select.select([0], [], [], lease / 3)[0]:
            if not os.read(0, 4096):
                return
        else:
            renew = renew or _renewer(location, worker, lease, parent)
            renew()


def _renewer(location: str, worker: int, lease: float, parent: int) -> Callable[[], None]:
    import psutil

    from ferryq.errors import FerryqError
    from ferryq.storage import open_database

    database, process = open_database(location), psutil.Process(parent)
    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)

    def renew() -> None:
        with suppress(FerryqError, psutil.Error):
            if process.status() not in halted:
                with database.link() as link:
                    link.renew(worker, database.now() + lease)

    return renew


if __name__ == "__main__":
    _keep()
