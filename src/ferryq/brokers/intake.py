"""Opening and closing a worker's inboxes, as pauses, hours and declarations change.

The dispatcher calls this, and has other queues and the timers to serve. So once the worker has
started, whatever waits for the broker runs in the background.
"""

import logging
from collections.abc import Callable, Mapping
from threading import Thread

from ferryq.brokers.base import Broker
from ferryq.brokers.declared import is_carried, own_layout
from ferryq.brokers.inbox import Inbox
from ferryq.brokers.layout import Lane, QueueLayout
from ferryq.errors import StorageError, Unavailable
from ferryq.storage.database import impatiently
from ferryq.storage.declarations import Declarations
from ferryq.storage.source import Interest

log = logging.getLogger("ferryq")


class Survey:
    """The depths of some queues that are about to be read, so that their backlogs keep order."""

    def __init__(self, layouts: dict[str, QueueLayout]) -> None:
        self.layouts = layouts
        self.depths: dict[Lane, int] = {}
        self.done = False

    @impatiently()
    def measure(self, broker: Broker, *, strict: bool) -> None:
        """One that cannot be measured is read regardless, and its consumer says why."""
        try:
            for layout in self.layouts.values():
                try:
                    self.depths |= broker.depth(layout)
                except Unavailable:
                    return
                except StorageError:
                    if strict:
                        raise
        finally:
            self.done = True


class Intake:
    def __init__(self, broker: Broker, wake: Callable[[], None]) -> None:
        self.inboxes: dict[str, Inbox] = {}
        self._broker, self._wake = broker, wake
        self._started = False
        self._survey: Survey | None = None
        self._closing: dict[str, Thread] = {}
        self._trouble: dict[str, str] = {}

    @property
    def opening(self) -> bool:
        return self._survey is not None

    @property
    def due(self) -> bool:
        """Whether `follow` has inboxes to open."""
        return (survey := self._survey) is not None and survey.done

    def follow(self, declarations: Declarations, interests: Mapping[str, Interest]) -> None:
        """Read the lanes that the worker now serves, and give back those that it does not."""
        for queue, inbox in self.inboxes.copy().items():
            self._note_trouble(queue, str(inbox.consumer.trouble or ""))
            if not inbox.follow(declarations, interests[queue].priorities()):
                self._give_back(queue)
        wanted = {
            queue: own_layout(declarations, queue)
            for queue, interest in interests.items()
            if queue not in self.inboxes and is_carried(queue) and interest.priorities()
        }
        if not self._started:
            self._started, self._survey = True, Survey(wanted)
            self._survey.measure(self._broker, strict=True)
        if (survey := self._survey) and survey.done:
            self._survey = None
            ready = [queue for queue in wanted if survey.layouts.get(queue) == wanted[queue]]
            for queue in ready:
                self.inboxes[queue] = Inbox(
                    self._broker, declarations, queue, interests[queue], survey.depths, self._wake
                )
                del wanted[queue]
                self._wake()
            # Otherwise the queue that connects first would go first, whatever its place or weight.
            for queue in ready:
                self.inboxes[queue].await_backlog()
        if wanted and not self._survey:
            self._start_survey(wanted)

    def _start_survey(self, layouts: dict[str, QueueLayout]) -> None:
        survey = self._survey = Survey(layouts)
        closing = [self._closing[queue] for queue in layouts if queue in self._closing]

        def run() -> None:
            for thread in closing:  # What they give back must be counted, and read first.
                thread.join()
            survey.measure(self._broker, strict=False)
            self._wake()

        _in_background(run)

    def _give_back(self, queue: str) -> None:
        self._closing[queue] = _in_background(self.inboxes.pop(queue).consumer.close)

    def _note_trouble(self, queue: str, trouble: str) -> None:
        if trouble != self._trouble.get(queue, ""):
            log.warning("%s: %s", queue, trouble or f"receiving from {self._broker.name} again")
            self._trouble[queue] = trouble

    def close(self) -> None:
        for queue in list(self.inboxes):
            self._give_back(queue)
        for thread in self._closing.values():
            thread.join()


def _in_background(work: Callable[[], None]) -> Thread:
    thread = Thread(target=work, name="ferryq intake", daemon=True)
    thread.start()
    return thread
