"""What a worker does when storage fails it: wait out an outage, and confine anything else."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic

from ferryq.errors import CommitUnknown, StorageError, Unavailable
from ferryq.policy.scheduler.scheduler import Scheduler
from ferryq.storage.errors import Busy, ClaimLost, Outdated
from ferryq.worker.failures import log

RETRY_WHEN_BUSY = 0.001
RETRY_AFTER_OUTAGE = 0.25
RETRY_AFTER_REFUSAL = 5.0
DRAIN_TIMEOUT = 60.0
REFUSAL_TIMEOUT = 3.0
LOG_AGAIN_AFTER = 60.0

PASSING = (Busy, Outdated, Unavailable, CommitUnknown)
"""Waiting cures these. Any other StorageError is a refusal, which needs somebody to act."""


class StorageErrors:
    def __init__(self, scheduler: Scheduler, *, drains: bool) -> None:
        self.retry_at = -inf
        """Until then the worker leaves storage alone."""
        self.fatal: StorageError | None = None
        """The error with which the worker must stop."""
        self._scheduler, self._drains = scheduler, drains
        self._failing_since: float | None = None
        self._refused_since: float | None = None
        self._logged_at: dict[str, float] = {}

    def worker_failed(self, error: StorageError) -> None:
        """Note an error that concerns all of the worker's queues."""
        now = monotonic()
        self.retry_at = now + RETRY_AFTER_OUTAGE
        if not isinstance(error, PASSING):
            self._refused_since = self._refused_since or now
            if self._drains or now - self._refused_since > REFUSAL_TIMEOUT:
                self.fatal = self.fatal or error
        elif self._failing_since is None:
            self._failing_since = now
            log.warning("waiting out an outage: %s", _diagnosis(error))
        elif self._drains and now - self._failing_since > DRAIN_TIMEOUT:
            self.fatal = self.fatal or error

    def worker_succeeded(self) -> None:
        if self._failing_since is not None:
            log.warning("the outage is over")
        self._failing_since = self._refused_since = None

    def batch_failed(self, queue: str, error: StorageError) -> None:
        """Note an error for which a batch was handed back uncharged."""
        if isinstance(error, Busy):
            self._scheduler.suspend(queue, RETRY_WHEN_BUSY)
        elif isinstance(error, (*PASSING, ClaimLost)):
            log.warning("%s: a batch is handed back uncharged: %s", queue, _diagnosis(error))
            self._scheduler.suspend(
                queue, 0 if isinstance(error, ClaimLost) else RETRY_AFTER_OUTAGE
            )
        else:
            self.queue_refused(queue, error)

    def queue_refused(self, queue: str, error: StorageError) -> None:
        self._scheduler.suspend(queue, RETRY_AFTER_REFUSAL)
        self.refused(f"{queue}: cannot run its messages", error)

    def refused(self, what: str, error: StorageError) -> None:
        """Report a refusal that holds up only one thing. A drain cannot finish, so it stops."""
        if self._drains:
            self.fatal = self.fatal or error
        elif monotonic() - self._logged_at.get(what, -inf) > LOG_AGAIN_AFTER:
            self._logged_at[what] = monotonic()
            log.error("%s: %s", what, error)

    @contextmanager
    def confined_to(self, what: str) -> Iterator[None]:
        """Report a refusal in the block, and go on after it."""
        try:
            yield
        except PASSING:
            raise
        except StorageError as error:
            self.refused(what, error)


def _diagnosis(error: StorageError) -> str:
    """An unknown commit's own text is advice for a sender."""
    return (
        "the connection broke during a commit" if isinstance(error, CommitUnknown) else str(error)
    )
