"""One measurement: a fresh database, fresh processes, and a check of what they left."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from typing import NamedTuple

from benchmarks import servers, workload

SPAWN = multiprocessing.get_context("spawn")


class Setup(NamedTuple):
    """All that a fresh process needs to open a system."""

    system: type
    database: str
    broker: str | None = None

    def open(self):
        return closing(self.system(self.database, self.broker))


def measure(system, job, database_kind, count):
    """Messages a second. Imports and first connections are outside the clock, for everyone."""
    orders = workload.make_orders(count)
    with servers.DATABASES[database_kind]() as database, servers.BROKERS[system.broker]() as broker:
        setup = Setup(system, database, broker)
        workload.create_ledger(database)
        if job in ("send", "send_many"):
            seconds = in_fresh_process(time_sending, setup, job, orders)
            expect_unhandled(setup, count)
        else:
            in_fresh_process(time_sending, setup, "fill", orders)
            expect_unhandled(setup, count)
            seconds = time_workers(setup, job)
            expect_unhandled(setup, 0)
            workload.check_ledger(database, [] if job == "empty" else orders)
    return count / seconds


def time_sending(setup, method, orders):
    with setup.open() as system:
        system.install()
        started = time.monotonic()
        getattr(system, method)(orders)
        return time.monotonic() - started


def time_workers(setup, job):
    """From the moment the workers start together until the last has settled its last message."""
    processes = setup.system.processes(job)
    with SPAWN.Manager() as manager, ProcessPoolExecutor(processes, SPAWN) as pool:
        together = manager.Barrier(processes, timeout=60)
        workers = [pool.submit(time_worker, setup, job, together) for _ in range(processes)]
        starts, ends = zip(*(worker.result() for worker in workers), strict=True)
    return max(ends) - min(starts)


def time_worker(setup, job, together):
    with setup.open() as system:
        together.wait()
        started = time.monotonic()
        system.drain(job)
        return started, time.monotonic()


def expect_unhandled(setup, expected):
    found = in_fresh_process(count_unhandled, setup)
    if found != expected:
        raise workload.WrongResult(f"{found:,} messages are unhandled, not {expected:,}")


def count_unhandled(setup):
    with setup.open() as system:
        return system.unhandled()


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()
