"""Running a sample through the user's own handlers, with one setting after another."""

import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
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
from ferryq.worker.handlers import Around, Handler, ScopeMaker
from ferryq.worker.meter import Report
from ferryq.worker.plans import DEFAULT_LEASE, PoolPlan, QueuePlan, WorkerPlan

ROUNDS = 3
ROUND_SECONDS = 1.0
LONGEST_ROUND = 10.0
FEWEST_COMMITS = 2
NEAR_BEST = 0.9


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


class _Timed(Around):
    """Notes a batch's times."""

    def __init__(self, batches: list["_Timed"], inner: ScopeMaker | None, connection: Any) -> None:
        self.began = self.handled = self.ended = monotonic()
        self.committed = False
        super().__init__(inner, connection)
        batches.append(self)

    def flush(self) -> None:
        super().flush()
        self.handled = monotonic()

    def close(self, committed: bool) -> None:
        self.ended, self.committed = monotonic(), committed
        super().close(committed)


@dataclass(frozen=True)
class Trials:
    handler: Handler
    sample: list[Any]
    kind: str | None
    stand_in: Callable[[], AbstractContextManager[Queue]]
    """Gives each round an empty queue in place of the handler's own."""

    def measure(self, setting: Setting) -> Result:
        rounds = []
        for _ in range(ROUNDS):
            with self.stand_in() as queue:
                rounds.append(self._round(queue, setting))
        return sorted(rounds, key=lambda result: result.per_second)[ROUNDS // 2]

    def _round(self, queue: Queue, setting: Setting) -> Result:
        batches: list[_Timed] = []
        queue.send_many(self.sample, kind=self.kind)
        report = _run_briefly(Worker(self._plan(queue.name, setting, batches), queue.app.store))
        committed = [batch for batch in batches if batch.committed]
        if not committed or report.dead > report.handled:
            raise _failure(queue)
        elapsed = max(batch.ended for batch in batches) - min(batch.began for batch in batches)
        return Result(
            *setting,
            per_second=report.handled / elapsed,
            per_commit=report.handled / report.commits,
            commit_ms=1000 * fmean(batch.ended - batch.handled for batch in committed),
            redone_ms=1000 * fmean(batch.handled - batch.began for batch in committed),
            failed=report.dead,
        )

    def _plan(self, name: str, setting: Setting, batches: list[_Timed]) -> WorkerPlan:
        assert self.handler.rules
        slots = Bounds(setting.concurrency, setting.concurrency)
        rules = replace(self.handler.rules, batch=setting.batch, concurrent=slots.most > 1)
        scope = partial(_Timed, batches, self.handler.scope)
        handler = replace(self.handler, rules=rules, scope=scope)
        queue = QueuePlan(name, {None: handler}, Retries(1, 0), DEFAULT_LEASE)
        pool = PoolPlan("tune", {name: priority.ALL}, slots)
        return WorkerPlan({name: queue}, [pool], grace=rules.timeout, drains=True)


def _run_briefly(worker: Worker) -> Report:
    """A slow round is ended early, but not before it has something to measure."""
    finished, latest = threading.Event(), monotonic() + LONGEST_ROUND

    def limit() -> None:
        while not finished.wait(ROUND_SECONDS):
            if worker.report.commits >= FEWEST_COMMITS or monotonic() > latest:
                worker.stop()

    threading.Thread(target=limit, daemon=True).start()
    try:
        report = worker.run()
    finally:
        finished.set()
    if worker.signalled:
        raise KeyboardInterrupt
    return report


def _failure(queue: Queue) -> ConfigError:
    if not (letters := queue.dead_letters(1)):
        return ConfigError(
            f"nothing committed in {LONGEST_ROUND:g} s; the handler is too slow, or only retries"
        )
    problem = f"most of the sample failed ({' '.join((letters[0].reason or '').split())})"
    if re.search(r"^(sqlite3|psycopg)\.", letters[0].traceback or "", re.MULTILINE):
        return ConfigError(
            f"{problem}; the scratch database needs the app's tables, and if they refuse a repeat "
            "of the sample, empty them with --reset 'delete from T'"
        )
    return ConfigError(f"{problem}; check that its records and fields are what the handler expects")
