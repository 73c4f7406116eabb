"""One worker process, from both sides of the connection to its supervisor.

The supervisor sends what makes the worker and, later, grace periods to stop within. The child
sends its status whenever that changes. The system closes the connection however the supervisor
ends, so a child always learns that it is alone.
"""

import atexit
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe
from time import monotonic, sleep

from ferryq.cli.exits import leave
from ferryq.cli.terminal import explain
from ferryq.errors import FerryqError, Unavailable
from ferryq.running import Worker
from ferryq.worker.meter import Report

STATUS_EVERY = 0.2
OVERTIME = 5.0
"""How long past its grace period a process has to settle and leave, before it is killed."""
PROGRAM = f"""
import sys; sys.path[:] = sys.argv[2:]
from {__name__} import main; main(int(sys.argv[1]))
"""

log = logging.getLogger("ferryq")


@dataclass(frozen=True)
class Status:
    starting: bool = True
    busy: bool = False
    report: Report = field(default_factory=Report)
    finished: bool = False
    """Its worker ran to its end. An exit status cannot tell, as a handler may call `os._exit`."""
    fatal: str | None = None
    """An error that another process would meet too."""


class Child:
    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or one Ctrl-C would reach it twice
            )
        self.started_at = monotonic()
        self.status = Status()
        self.kill_at: float | None = None
        """Set once it has been asked to stop."""
        self._tell(make_worker)

    def stop(self, grace: float) -> None:
        self.kill_at = min(self.kill_at or float("inf"), monotonic() + grace + OVERTIME)
        self._tell(grace)

    def poll(self) -> int | None:
        """Catch up with it, and give its exit status if it has ended."""
        if self.kill_at and monotonic() > self.kill_at:
            self.process.kill()
        exit_status = self.process.poll()
        with suppress(EOFError, OSError):
            while self.connection.poll():
                self.status = self.connection.recv()
        if exit_status is not None:
            self.connection.close()
            _kill_group(self.process.pid)
        return exit_status

    def _tell(self, message: object) -> None:
        with suppress(OSError):  # it has died, which `poll` will find
            self.connection.send(message)


def _kill_group(leader: int) -> None:
    """Whatever a worker's handlers started is in its process group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    supervised = _Supervised(Connection(descriptor))
    leave(supervised.run(), supervised.end_if_orphaned)


class _Supervised:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._worker: Worker | None = None
        self._finished = self._orphaned = False
        self._fatal: str | None = None
        self._sent = Status()
        self._sending = threading.Lock()

    def run(self) -> int:
        atexit.register(self.end_if_orphaned)  # first, so that it follows the app's own
        try:
            making = self._connection.recv_bytes()
            threading.Thread(target=self._obey, name="ferryq supervision", daemon=True).start()
            self._worker = worker = pickle.loads(making)()
            worker.run()
            self._finished = not worker.signalled
        except Exception as error:
            if self._would_recur(error):
                self._fatal = explain(error)
            else:
                log.error("%s", explain(error))
            return 1
        finally:
            self._send_status()
        return 0

    def _would_recur(self, error: Exception) -> bool:
        if isinstance(error, Unavailable):  # a drain raises it only after long patience
            return bool(self._worker and self._worker.plan.drains)
        return not self._worker or isinstance(error, FerryqError)

    def _obey(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if self._connection.poll(STATUS_EVERY):
                    self._stop(self._connection.recv())
                self._send_status()
        self._orphaned = True
        grace = self._worker.plan.grace if self._worker else 0
        self._stop(grace)
        sleep(grace + OVERTIME)
        self.end_if_orphaned()

    def end_if_orphaned(self) -> None:
        if self._orphaned:
            _kill_group(os.getpid())

    def _stop(self, grace: float) -> None:
        if not self._worker:  # still importing, so it holds no messages
            os._exit(0)
        self._worker.stop(grace)

    def _send_status(self) -> None:
        with self._sending, suppress(OSError):
            status = Status(finished=self._finished, fatal=self._fatal)
            if worker := self._worker:
                report = replace(worker.report)  # a copy, to compare with later
                status = replace(status, starting=False, busy=worker.busy, report=report)
            if status != self._sent:
                self._connection.send(status)
                self._sent = status
