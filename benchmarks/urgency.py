"""How soon an urgent message starts: from just before `send`, in another process, to its handler.

The worker has one slot and batches of 100. It is either idle, or behind a backlog of low
messages whose handlers take 1 ms each, or draining a long backlog at full speed.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich import box
from rich.table import Table

from benchmarks import report, servers, systems, workload
from benchmarks.measure import SPAWN, Setup, in_fresh_process

PAUSES = {15_000: 0.001, 0: 0, 1_500_000: 0}  # by backlog: the seconds that a low message takes
SAMPLES = 300
MEAN_GAP = 0.03  # random gaps, so that sends cannot fall into step with a poll or a batch
CONTENDERS = [("sqlite", "ferryq"), ("postgres", "ferryq"), ("postgres", "pgqueuer")]


class Stopwatch:
    """The handler. The monotonic clock is the same in every process of a machine."""

    def __init__(self, running, pause):
        self.running, self.pause = running, pause
        self.waits = []
        self.low_handled = 0

    def handle(self, body):
        """Return whether this was the last urgent message."""
        if "sent" in body:
            self.waits.append(time.monotonic() - body["sent"])
            return len(self.waits) == SAMPLES
        if "first" in body:
            self.running.set()
        elif len(self.waits) < SAMPLES:
            self.low_handled += 1
            if self.pause:
                time.sleep(self.pause)
        return False


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.urgency", description=__doc__)
    parser.add_argument("--database", action="append", choices=servers.DATABASES)
    parser.add_argument("--system", action="append", choices=["ferryq", "pgqueuer"])
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    results = [
        measure(systems.load(name), database, backlog)
        for database, name in CONTENDERS
        if database in (options.database or [database]) and name in (options.system or [name])
        for backlog in PAUSES
    ]
    show(results)
    if options.json:
        report.save(results, options.json)


def measure(system, database_kind, backlog):
    with (
        servers.DATABASES[database_kind]() as database,
        SPAWN.Manager() as manager,
        ProcessPoolExecutor(1, SPAWN) as pool,
    ):
        setup, running = Setup(system, database), manager.Event()
        in_fresh_process(build_backlog, setup, backlog)
        worker = pool.submit(work, setup, running, PAUSES[backlog])
        while not running.wait(1):
            if worker.done():
                worker.result()
        in_fresh_process(send_urgent, setup)
        waits, low_handled = worker.result()
    if backlog and low_handled >= backlog:
        raise workload.WrongResult("the backlog ran out before the last urgent message")
    return {
        "database": database_kind,
        "system": system.name,
        "backlog": backlog,
        "median_ms": round(1000 * statistics.median(waits), 2),
        "p99_ms": round(1000 * statistics.quantiles(waits, n=100, method="inclusive")[-1], 2),
    }


def build_backlog(setup, backlog):
    with setup.open() as system:
        system.install()
        system.send_many([{"first": True}, *workload.make_orders(backlog)], workload.LOW)


def work(setup, running, pause):
    stopwatch = Stopwatch(running, pause)
    with setup.open() as system:
        system.serve_on_one_slot(stopwatch.handle)
    return stopwatch.waits, stopwatch.low_handled


def send_urgent(setup):
    gaps = random.Random(1)
    with setup.open() as system:
        for _ in range(SAMPLES):
            time.sleep(MEAN_GAP * gaps.uniform(0.5, 1.5))
            system.send_one({"sent": time.monotonic()}, workload.HIGH)


def show(results):
    numbers = report.right("Backlog", "Median, ms", "p99, ms")
    table = Table("Database", "System", *numbers, box=box.MARKDOWN)
    for result in results:
        table.add_row(
            report.DATABASE_TITLES[result["database"]],
            result["system"],
            f"{result['backlog']:,}",
            f"{result['median_ms']:.1f}",
            f"{result['p99_ms']:.1f}",
        )
    report.console.print(table)


if __name__ == "__main__":
    main()
