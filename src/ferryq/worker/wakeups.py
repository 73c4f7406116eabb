"""What wakes a worker's loop: a notification, another thread, or the time."""

import selectors
import threading
from collections import deque
from collections.abc import Iterable
from math import inf
from time import monotonic

from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.wake_pipe import WakePipe

LOOK_EVERY = 0.0005
LONGEST_COURTESY = 0.001


class Wakeups:
    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.next_look = 0.0
        """When a busy slot should next call `let_loop_run`."""
        self._pipe = WakePipe()
        self._descriptors: list[int] = []
        self._for_loop = self._for_slots = _watching([])
        """A selector serves one thread at a time."""
        self._looking = threading.Lock()
        self._own: deque[Notification] = deque()
        self._wake_at = 0.0
        self._is_waiting = False
        """Whether the loop would deal with news at once, rather than after a claim."""
        self._handled = threading.Condition(threading.Lock())

    # For any thread

    def wake(self) -> None:
        """Wake the loop. It is safe in a signal handler."""
        self._pipe.wake()

    def notify(self, notifications: Iterable[Notification]) -> None:
        """Pass on the worker's own notifications, which its listener may bring late or never."""
        self._own.extend(notifications)

    def let_loop_run(self) -> None:
        """If the loop has news, pause until it has dealt with it.

        Beside a busy handler the loop would get the GIL only after 5 ms, too late for urgent work.
        """
        self.next_look = monotonic() + LOOK_EVERY
        # The look comes first, since it lends the GIL to a loop that is busy.
        if self._has_news() and self._is_waiting:
            with self._handled:
                self._handled.wait(LONGEST_COURTESY)
            self.next_look = monotonic() + LOOK_EVERY

    def _has_news(self) -> bool:
        with self._looking:
            return bool(self._for_slots.select(0))

    # For the loop

    @property
    def pending(self) -> bool:
        return bool(self._own)

    def receive(self) -> list[Notification]:
        received = self.listener.receive() if self.listener else []
        received += [self._own.popleft() for _ in range(len(self._own))]
        return list(dict.fromkeys(received))

    def handled(self) -> None:
        """Let the slots that paused for the loop go on."""
        self._is_waiting = False
        with self._handled:
            self._handled.notify_all()

    def wake_at(self, time: float) -> None:
        self._wake_at = min(self._wake_at, time)

    def wake_in(self, seconds: float) -> None:
        self.wake_at(monotonic() + seconds)

    def wait(self, longest: float) -> None:
        """Sleep until there is news, or until the earliest time that was asked for."""
        timeout = 0 if self._own else min(longest, self._wake_at - monotonic())
        descriptors = [self._pipe.fileno()]
        if self.listener:
            timeout = min(timeout, self.listener.poll_interval())
            descriptors += self.listener.filenos()
        if descriptors != self._descriptors:
            self._descriptors = descriptors
            self._for_loop, self._for_slots = _watching(descriptors), _watching(descriptors)
        self._is_waiting = True
        self._for_loop.select(timeout)
        self._pipe.was_woken()
        self._wake_at = inf

    def close(self) -> None:
        self._for_slots = _watching([])
        if self.listener:
            self.listener.close()
        self._pipe.close()


def _watching(descriptors: list[int]) -> selectors.BaseSelector:
    selector = selectors.PollSelector()
    for descriptor in descriptors:
        selector.register(descriptor, selectors.EVENT_READ)
    return selector
