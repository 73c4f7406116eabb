"""Keeping worker processes at work: starting, replacing, retiring and stopping them."""

import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple
from math import inf
from multiprocessing.connection import wait
from time import monotonic

from ferryq.cli.processes import init
from ferryq.cli.processes.child import Child
from ferryq.cli.processes.recipe import Recipe
from ferryq.cli.processes.scaling import ProcessCount
from ferryq.cli.processes.status import RETIRING_GRACE
from ferryq.errors import FerryqError
from ferryq.worker.meter import Report
from ferryq.worker.supervision import Predecessor

TICK = 0.2
FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 10.0
HEALTHY_AFTER = 10.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

log = logging.getLogger("ferryq")


class Supervisor:
    """Runs a recipe's worker in as many processes as `count` wants or, with none, in a sole one.

    A sole process stands for the command: it gets the command's signals, and if it crashes the
    command ends. So that the app is imported only once, its supervisor knows nothing of the app.
    Whenever `edits` names a file, the processes are replaced.
    """

    def __init__(
        self, recipe: Recipe, count: ProcessCount | None, edits: Iterator[str | None] | None = None
    ) -> None:
        self.report = Report()
        self.signalled: int | None = None
        self.crashed = False
        """Whether a process died, in which case the report may lack its last messages."""
        self.crash_status: int | None = None
        """The exit status that the command owes to the crash of its sole process."""
        self.wants_processes = False
        """Whether the sole process found that the app's settings ask for several."""
        self._recipe, self._count, self._edits = recipe, count, edits
        self._children: list[Child] = []
        self._predecessors: list[Predecessor] = []
        self._backoff = self._start_after = 0.0
        self._drained = self._has_started = self._in_a_hurry = False
        self._wakeups, self._waker = socket.socketpair()

    def run(self) -> Report:
        """Run until SIGTERM, Ctrl-C or the end of a drain. A second signal ends the grace."""
        with self._wakeups, self._waker, self._taking_signals(), ExitStack() as stack:
            stack.callback(self._stop_all)
            if self._count:
                stack.enter_context(self._count.watching())
            while not self._is_over():
                self._reload_if_edited()
                self._resize(self._wanted())
                for child, exit_status in self._reap():
                    self._ended(child, exit_status)
        return self.report

    def _is_over(self) -> bool:
        if self.signalled or self.crash_status or self.wants_processes:
            return True
        return self._drained and not (self._children or self._predecessors)

    @contextmanager
    def _taking_signals(self) -> Iterator[None]:
        forwarded = () if self._count else FORWARDED_SIGNALS
        with ExitStack() as stack:
            self._waker.setblocking(False)
            for number in (*STOP_SIGNALS, signal.SIGCHLD, *forwarded):
                if number in forwarded and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # Under nohup, the worker must ignore it too.
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, _: object) -> None:
        if number in STOP_SIGNALS:
            self._in_a_hurry, self.signalled = bool(self.signalled), number
        elif number in FORWARDED_SIGNALS:
            for child in self._children:
                child.signal(number)
        with suppress(BlockingIOError):
            self._waker.send(b"\0")

    def _reload_if_edited(self) -> None:
        if self._edits and (path := next(self._edits)):
            log.info("reloading, as %s has changed", path)
            self._start_after = 0.0
            for child in self._children:
                child.stop()

    # Starting and retiring

    def _wanted(self) -> int:
        working = [child.status for child in self._children if child.is_working]
        if self._drained:
            wanted = len(working)
        else:
            wanted = self._count.wanted(working) if self._count else 1
        return max(wanted, bool(self._predecessors))

    def _resize(self, wanted: int) -> None:
        working = [child for child in self._children if child.is_working]
        for child in sorted(working, key=lambda child: not child.status.busy)[wanted:]:
            log.info("retiring worker process %d", child.pid)
            child.stop(RETIRING_GRACE)
        if monotonic() >= self._start_after:
            for _ in range(min(wanted - len(working), self._room())):
                self._start()

    def _room(self) -> int:
        """A recycled process keeps its place for its grace period. Then work goes on beside it."""
        most, now = self._count.most if self._count else 1, monotonic()
        lingering = sum(now > it.retiring_since + it.status.grace for it in self._children)
        return most + min(lingering, most) - len(self._children)

    def _start(self) -> None:
        predecessors, self._predecessors = self._predecessors, []
        is_sole, is_first = not self._count, not self._has_started
        child = Child(self._recipe, predecessors, is_sole=is_sole, is_first=is_first)
        self._children.append(child)
        self._has_started = True
        if not (is_sole or self._recipe.drain):
            log.info("started worker process %d", child.pid)

    # Ending

    def _reap(self) -> list[tuple[Child, int]]:
        """Wait for a tick, a signal or a process's news, and give those that have ended."""
        connections = [it.connection for it in self._children if not it.connection.closed]
        if self._wakeups in wait([self._wakeups, *connections], TICK):
            self._wakeups.recv(4096)
        ended = [(each, status) for each in self._children if (status := each.poll()) is not None]
        for child, _ in ended:
            self._children.remove(child)
            parts = zip(astuple(self.report), astuple(child.status.report), strict=True)
            self.report = Report(*map(sum, parts))
        init.reap_orphans([child.pid for child in self._children])
        return ended

    def _ended(self, child: Child, exit_status: int) -> None:
        status = child.status
        if self.signalled:
            return
        if status.wants_processes:
            self.wants_processes = True
        elif status.signalled and not self._count:
            self.signalled = status.signalled
        elif child.hang or (exit_status and not child.is_working and not status.error):
            self._take_over_from(child)
        elif not (child.is_working or exit_status):
            self._predecessors += child.inherited if status.starting else []
            self._drained &= not status.retiring
        elif self._recipe.drain and status.finished:
            self._drained = True
        else:
            self._take_over_from(child)
            self._failed(child, exit_status)

    def _take_over_from(self, child: Child) -> None:
        self._predecessors += child.remains()
        self.crashed, self._drained = True, False

    def _failed(self, child: Child, exit_status: int) -> None:
        status, now = child.status, monotonic()
        how = f"status {exit_status}" if exit_status >= 0 else f"signal {-exit_status}"
        problem = status.error or f"worker process {child.pid} ended with {how}"
        if status.fatal and self._edits:
            log.error("%s; waiting for a change to the code", problem)
            self._start_after = inf
        elif status.fatal:
            raise FerryqError(f"a worker process cannot run: {problem}" if self._count else problem)
        elif self._count or self._edits or status.error:
            doubled = min(LONGEST_BACKOFF, max(FIRST_BACKOFF, 2 * self._backoff))
            self._backoff = FIRST_BACKOFF if now - child.started_at > HEALTHY_AFTER else doubled
            self._start_after = now + self._backoff
            log.warning("%s; another process may start in %g s", problem, self._backoff)
        else:
            log.error("%s", problem)
            self.crash_status = 128 - exit_status if exit_status < 0 else exit_status or 1

    def _stop_all(self) -> None:
        for child in self._children:
            child.stop()
        while self._children:
            if self._in_a_hurry:
                self._in_a_hurry = False
                for child in self._children:
                    child.stop(0)
            for child, exit_status in self._reap():
                if exit_status == -signal.SIGKILL:
                    log.warning(
                        "worker process %d was killed; its messages return when its lease lapses",
                        child.pid,
                    )
