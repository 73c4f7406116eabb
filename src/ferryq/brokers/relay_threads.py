"""The threads that relay the outbox, so that senders and handlers need not wait for a broker."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic

from ferryq.brokers import outbox
from ferryq.brokers.relay import Relay
from ferryq.storage.connection import Connection
from ferryq.storage.database import failing_fast

# How long a sender waits for one step of its relay.
STEP_SECONDS, SECONDS_PER_MESSAGE = 0.5, 0.002
# After a failed relay, senders leave the outbox to the workers for this long.
RELAY_PAUSE = 30.0
LAST_RELAY_SECONDS = 3.0

log = logging.getLogger("ferryq")


class _Expected(threading.local):
    count = 0


class SenderRelay:
    """Relays what a sender has committed. That is durable, so a failure only leaves it to workers.

    A relay that is late is not called off: it may have published, and must then delete its rows.
    It takes on the sends that follow, so that they neither wait for it nor for a worker.
    """

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._expected = _Expected()
        self._paused_until = 0.0
        self._last_step_by = inf
        self._late: list[threading.Thread] = []
        self._handed_over: dict[threading.Thread, int] = {}
        """How many more messages each relay has been left, for as long as it takes any on."""
        self._handing_over = threading.Lock()

    def expect(self, count: int) -> None:
        """Note that this thread has put messages in the outbox, and has yet to commit them."""
        self._expected.count += count

    def relay_expected(self) -> None:
        """Relay as many messages as this thread has noted. Waits only while that goes quickly."""
        remaining, self._expected.count = self._expected.count, 0
        if not remaining or monotonic() < self._paused_until or self._hand_over(remaining):
            return
        progress: SimpleQueue[int] = SimpleQueue()
        thread = threading.Thread(
            target=self._run, args=(remaining, progress), name="ferryq relay", daemon=True
        )
        with suppress(RuntimeError):  # No thread starts while Python exits.
            thread.start()
            try:
                while remaining > 0:
                    seconds = STEP_SECONDS + SECONDS_PER_MESSAGE * min(remaining, outbox.STEP)
                    remaining = progress.get(timeout=seconds)
            except Empty:
                self._late = [*self._still_running(), thread]
                threading.Thread(target=self._finish_at_exit, args=[thread], daemon=False).start()

    def finish(self) -> None:
        """Let late relays end their steps: one that is cut short is published a second time."""
        deadline = monotonic() + LAST_RELAY_SECONDS
        self._last_step_by = deadline - LAST_RELAY_SECONDS / 2
        for thread in self._still_running():
            thread.join(max(0, deadline - monotonic()))
        self._last_step_by = inf
        if self._still_running():
            _warn("the broker is slow to answer")

    def _finish_at_exit(self, late: threading.Thread) -> None:
        """Finish a late relay when the program ends. Under `atexit` no thread could start."""
        while late.is_alive():
            if not threading.main_thread().is_alive():
                self.finish()
                return
            late.join(0.1)

    def _hand_over(self, count: int) -> bool:
        """Leave messages to a late relay, and tell whether there was one."""
        with self._handing_over:
            for thread in self._still_running():
                if thread in self._handed_over:
                    self._handed_over[thread] += count
                    return True
        return False

    def _take_over(self) -> int:
        """Give how many messages this relay has been left. After none, it is left no more."""
        thread = threading.current_thread()
        with self._handing_over:
            if count := self._handed_over.pop(thread):
                self._handed_over[thread] = 0
        return count

    def _still_running(self) -> list[threading.Thread]:
        return [thread for thread in self._late if thread.is_alive()]

    @failing_fast()
    def _run(self, remaining: int, progress: SimpleQueue[int]) -> None:
        thread = threading.current_thread()
        self._handed_over[thread] = 0
        try:
            while remaining > 0:
                count = self._relay.step()
                remaining = remaining - count if count else 0
                progress.put(remaining)
                if remaining <= 0:
                    remaining = self._take_over()
                if remaining and monotonic() > self._last_step_by and thread in self._late:
                    _warn("the broker is slow to answer")
                    break
        except Exception as error:
            _warn(error)
            self._paused_until = monotonic() + RELAY_PAUSE
        with self._handing_over:
            self._handed_over.pop(thread, None)
        progress.put(0)


def _warn(why: object) -> None:
    log.warning("messages wait in the outbox for a worker to relay them: %s", why)


class WorkerRelay(threading.Thread):
    """Relays for a worker. It waits for the broker so that the handlers need not."""

    def __init__(self, relay: Relay) -> None:
        super().__init__(name="ferryq relay", daemon=True)
        self._relay = relay
        self._stepping = False
        self._wanted = threading.Event()
        self._stopping = False

    def has_pending(
        self, connection: Connection, served: Iterable[str], last_settled: float
    ) -> bool:
        """Tell whether a drain must wait for sends to its queues, or by its handlers."""
        for name in served:
            if outbox.counts(connection, name):
                if refusal := self._relay.refusals.get(name):
                    raise refusal
                self.wake()
                return True
        busy = self._wanted.is_set() or self._stepping
        return busy and outbox.holds_any_sent_by(connection, last_settled)

    def wake(self) -> None:
        """Ask for all that is in the outbox to be relayed."""
        self._wanted.set()

    def stop(self) -> None:
        """Relay once more, and end the thread."""
        self._stopping = True
        self._wanted.set()
        if self.is_alive():
            self.join(LAST_RELAY_SECONDS)

    def run(self) -> None:
        last = False
        while not last:
            self._wanted.wait()
            self._stepping = True
            self._wanted.clear()
            last = self._stopping
            try:
                while self._relay.step() and not self._stopping:
                    pass
            except Exception as error:  # Nothing would start this thread again.
                log.warning("messages wait in the outbox: %s", error)
            self._stepping = False
