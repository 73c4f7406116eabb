"""Running a sample through the user's own handlers, with one setting after another."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

from ferryq.config import Bounds
from ferryq.errors import ConfigError
from ferryq.policy import priority
from ferryq.policy.retry import Retries
from ferryq.queue import Queue
from ferryq.running import Worker
from ferryq.storage import editing
from ferryq.worker.handlers import Handler, PoolPlan, QueuePlan, Scope, WorkerPlan

ROUNDS = 3
ROUND_SECONDS = 1.0
LONGEST_ROUND = 10.0
FEWEST_COMMITS = 2
NEAR_BEST = 0.9
LEASE = 15.0


class Setting(NamedTuple):
    batch: int
    concurrency: int


@dataclass(frozen=True)
class Result:
    batch: int
    concurrency: int
    per_second: float
    per_commit: float
    commit_ms: float
    """From a batch's last handler returning to the end of its commit."""
    redone_ms: float
    """The handlers' time in one batch, which a failure at its end throws away."""
    failed: int


def recommended(results: list[Result]) -> Result:
    """Of those near the best, the one with the fewest messages in open transactions."""
    best = max(result.per_second for result in results)
    near = (result for result in results if result.per_second >= NEAR_BEST * best)
    return min(near, key=lambda result: (result.batch * result.concurrency, result.concurrency))


class _Timed:
    """A batch's scope that notes its times, around the handler's own scope if it has one."""

    def __init__(
        self, batches: list["_Timed"], inner: Callable[[Any], Scope] | None, connection: Any
    ) -> None:
        self.began = self.handled = self.ended = monotonic()
        self.committed = False
        self._inner = inner(connection) if inner else None
        self.tx = self._inner.tx if self._inner else connection
        batches.append(self)

    def flush(self) -> None:
        if self._inner:
            self._inner.flush()
        self.handled = monotonic()

    def close(self, committed: bool) -> None:
        self.ended, self.committed = monotonic(), committed
        if self._inner:
            self._inner.close(committed)


@dataclass(frozen=True)
class Trials:
    queue: Queue
    """A scratch queue, which stands in for the handler's own."""
    handler: Handler
    sample: list[Any]
    reset: Callable[[], None]

    def measure(self, setting: Setting) -> Result:
        rounds = sorted((self._round(setting) for _ in range(ROUNDS)), key=lambda r: r.per_second)
        return rounds[ROUNDS // 2]

    def _round(self, setting: Setting) -> Result:
        store, batches = self.queue.app.store, list[_Timed]()
        self.reset()
        self.queue.send_many(self.sample)
        worker = Worker(self._worker_plan(setting, batches), store)
        finished = threading.Event()
        threading.Thread(target=_limit, args=(worker, finished), daemon=True).start()
        try:
            report = worker.run()
        finally:
            finished.set()
        if worker.signalled:
            raise KeyboardInterrupt
        committed = [batch for batch in batches if batch.committed]
        if not committed or report.dead > report.handled:
            raise self._failure()
        with store.writing() as link:
            editing.discard_all(link, self.queue.name)
        elapsed = max(batch.ended for batch in batches) - min(batch.began for batch in batches)
        return Result(
            *setting,
            per_second=report.handled / elapsed,
            per_commit=report.handled / report.commits,
            commit_ms=1000 * fmean(batch.ended - batch.handled for batch in committed),
            redone_ms=1000 * fmean(batch.handled - batch.began for batch in committed),
            failed=report.dead,
        )

    def _worker_plan(self, setting: Setting, batches: list[_Timed]) -> WorkerPlan:
        assert self.handler.rules
        name, slots = self.queue.name, Bounds(setting.concurrency, setting.concurrency)
        rules = replace(self.handler.rules, batch=setting.batch, concurrent=slots.most > 1)
        scope = partial(_Timed, batches, self.handler.scope)
        handler = replace(self.handler, rules=rules, scope=scope)
        queue = QueuePlan(name, {None: handler}, Retries(1, 0), LEASE)
        pool = PoolPlan("tune", {name: priority.ALL}, slots)
        return WorkerPlan({name: queue}, [pool], rules.timeout, drains=True)

    def _failure(self) -> ConfigError:
        letters = self.queue.dead_letters(1)
        reason = letters[0].reason if letters else "the handler asked for a retry"
        return ConfigError(
            f"most of the sample failed ({reason}); the scratch database needs the app's tables, "
            "and if they refuse a repeat of the sample, empty them with --reset 'delete from ...'"
        )


def _limit(worker: Worker, finished: threading.Event) -> None:
    """End a slow round early, but not before it has something to measure."""
    latest = monotonic() + LONGEST_ROUND
    while not finished.wait(ROUND_SECONDS):
        if worker.report.commits >= FEWEST_COMMITS or monotonic() > latest:
            worker.stop()
