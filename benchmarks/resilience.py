"""How Ferryq performs in trouble: `python -m benchmarks.resilience --help`."""

import argparse
import logging
import random
import sqlite3
import statistics
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import ferryq
from benchmarks import servers
from benchmarks.workload import WrongResult
from tests.support import databases
from tests.support.processes import Process
from tests.support.waiting import wait_until

HOT_ACCOUNTS = 100
BODY = "x" * 120


@contextmanager
def workers(database, handler, *, count=1, **options):
    """Processes that have connected, and that handle the queue "jobs" until the block ends."""
    processes = [Process(work, database, handler, options) for _ in range(count)]
    try:
        with closing(ferryq.App(database)) as app:
            app.queue("jobs").stats()
        wait_until(
            lambda: len(databases.execute(database, "select 1 from ferryq_workers")) >= count
        )
        yield processes
    finally:
        for process in processes:
            process.kill()


def work(database, handler, options):
    logging.getLogger("ferryq").setLevel(logging.ERROR)
    app = ferryq.App(database)
    app.queue("jobs").transacted(**options)(handler)
    app.worker().run()


@contextmanager
def jobs_on(database):
    with closing(ferryq.App(database)) as app:
        yield app.queue("jobs")


def seconds_until_empty(database):
    started = time.monotonic()
    with closing(databases.connect(database)) as connection:
        # From the newest end, where no handled rows lie in the way.
        while connection.execute("select max(seq) from ferryq_messages").fetchone()[0]:
            time.sleep(0.02)
    return time.monotonic() - started


def ignore(message, tx):
    pass


def hang(message, tx):
    time.sleep(600)


def resumption(scale):
    for kind, fresh in servers.DATABASES.items():
        with fresh() as database, jobs_on(database) as jobs:
            jobs.send(BODY)
            with workers(database, hang):
                wait_until(lambda jobs=jobs: jobs.stats().running)
            killed_at = time.monotonic()
            with workers(database, ignore):
                seconds_until_empty(database)
                yield f"{kind}: work resumes {time.monotonic() - killed_at:.1f} s after a kill"


def transfer(message, tx):
    source, target = message.body
    tx.execute("update accounts set balance = balance - 1 where id = %s", [source])
    tx.execute("update accounts set balance = balance + 1 where id = %s", [target])


def transfer_rate(processes, count):
    draw = random.Random(1)
    transfers = [draw.sample(range(HOT_ACCOUNTS), 2) for _ in range(count)]
    with servers.fresh_postgres() as database, jobs_on(database) as jobs:
        for statement in (
            "create table accounts (id integer primary key, balance integer default 0)",
            f"insert into accounts (id) select generate_series(0, {HOT_ACCOUNTS - 1})",
        ):
            databases.execute(database, statement)
        with workers(database, transfer, count=processes):
            jobs.send_many(transfers)
            seconds = seconds_until_empty(database)
        balances = Counter(dict(databases.execute(database, "select id, balance from accounts")))
    expected = Counter(target for _, target in transfers)
    expected.subtract(source for source, _ in transfers)
    if balances != expected:
        raise WrongResult("the balances are wrong")
    return count / seconds


def hot_accounts(scale):
    one, four = (transfer_rate(processes, int(50_000 * scale)) for processes in (1, 4))
    yield f"one process {one:,.0f} transfers a second, four {four:,.0f}: {four / one:.0%}"


def drain_rate(count, *, old_snapshot):
    with servers.fresh_postgres() as database, jobs_on(database) as jobs, ExitStack() as stack:
        jobs.send_many(BODY for _ in range(count))
        if old_snapshot:
            holder = stack.enter_context(databases.connect(database))
            holder.execute("begin isolation level repeatable read; select from ferryq_meta")
        jobs.transacted()(ignore)
        started = time.monotonic()
        if jobs.app.drain().handled != count:
            raise WrongResult("some messages were skipped")
        return count / (time.monotonic() - started)


def old_snapshot(scale):
    normal, held = (drain_rate(int(500_000 * scale), old_snapshot=old) for old in (False, True))
    yield f"normally {normal:,.0f} messages a second, under it {held:,.0f}: {held / normal:.0%}"


def take_a_millisecond(message, tx):
    time.sleep(0.001)


def waits(action, seconds, longest_pause):
    """How long each call took. The pauses are random, so as not to fall in with the worker."""
    draw, end, durations = random.Random(1), time.monotonic() + seconds, []
    while time.monotonic() < end:
        time.sleep(draw.uniform(0, longest_pause))
        started = time.monotonic()
        action()
        durations.append(time.monotonic() - started)
    return durations


def sqlite_fairness(scale):
    for count in (1, 3):
        for line in waits_beside_workers(count, seconds=max(3, 30 * scale)):
            yield f"beside {count} of the workers, {line}"


def waits_beside_workers(count, seconds):
    with (
        servers.fresh_sqlite() as database,
        jobs_on(database) as jobs,
        closing(sqlite3.connect(database)) as own,
    ):

        def write():
            with own:
                own.execute("insert into visits values (1)")

        own.execute("create table visits (visitor integer)")
        jobs.send_many(BODY for _ in range(int(3000 * seconds)))
        with workers(database, take_a_millisecond, count=count):
            sends = waits(lambda: jobs.send(BODY), seconds, longest_pause=0.02)
            writes = waits(write, seconds, longest_pause=0.3)
            if not jobs.stats().ready:
                raise WrongResult("the backlog ran out")
    p99 = statistics.quantiles(sends, n=100, method="inclusive")[98]
    yield f"{len(sends):,} sends, p99 {p99 * 1000:.1f} ms"
    yield f"{len(writes):,} writes by the application, the longest wait {max(writes):.2f} s"


MEASUREMENTS = {
    measure.__name__: measure
    for measure in (resumption, hot_accounts, old_snapshot, sqlite_fairness)
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resilience")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size")
    parser.add_argument("--only", choices=MEASUREMENTS, action="append")
    options = parser.parse_args()
    for name in options.only or MEASUREMENTS:
        for line in MEASUREMENTS[name](options.scale):
            print(f"{name.replace('_', ' ')}: {line}", flush=True)


if __name__ == "__main__":
    main()
