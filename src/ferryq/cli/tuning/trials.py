"""Running a sample through the user's own handlers, with one setting after another."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

from msgspec import structs

from ferryq.errors import ConfigError
from ferryq.message import Message
from ferryq.middleware import Transaction
from ferryq.model import priority
from ferryq.model.settings import Bounds, QueueSettings
from ferryq.policy.retry import Retries
from ferryq.policy.scheduler.plans import PoolPlan
from ferryq.queue import Queue
from ferryq.runtime.wrapping import HandlerMiddleware, Transactions, wrapped
from ferryq.worker.handlers import Handler
from ferryq.worker.meter import Report
from ferryq.worker.plans import QueuePlan, WorkerPlan
from ferryq.worker.worker import Worker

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


@dataclass
class _Times:
    """When a batch's first handler began, its last one returned, and its transaction ended."""

    began: float
    handled: float = 0.0
    ended: float = 0.0
    committed: bool = False

    def end(self, committed: bool) -> None:
        self.ended, self.committed = monotonic(), committed


def _timing(batches: list[_Times]) -> HandlerMiddleware:
    def time_batch(messages: list[Message[Any]], transaction: Transaction) -> Iterator[None]:
        if not (times := transaction.state.get(_Times)):
            batches.append(times := transaction.state.setdefault(_Times, _Times(monotonic())))
            transaction.on_end(times.end)
        yield
        times.handled = monotonic()

    return HandlerMiddleware(time_batch, async_only=False)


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
        batches: list[_Times] = []
        queue.send_many(self.sample, kind=self.kind)
        report = _run_briefly(Worker(self._plan(queue, setting, batches), queue.app.store))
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

    def _plan(self, queue: Queue, setting: Setting, batches: list[_Times]) -> WorkerPlan:
        assert self.handler.rules
        slots = Bounds(setting.concurrency, setting.concurrency)
        rules = structs.replace(self.handler.rules, batch=setting.batch, concurrent=slots.most > 1)
        transactions, name = Transactions(lambda: queue.app.store), queue.name
        once = replace(self.handler, rules=rules, retries=Retries(1, 0))
        handler = wrapped(once, [_timing(batches)], transactions)
        return WorkerPlan(
            {name: QueuePlan(name, {None: handler}, QueueSettings().lease)},
            [PoolPlan("tune", {name: priority.ALL}, slots)],
            grace=rules.timeout,
            drains=True,
            lifespans=tuple(queue.app.runtime.middleware.lifespans),
        )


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
