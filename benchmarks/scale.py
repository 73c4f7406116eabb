"""Large backlogs, memory, start-up times and the cost of idling."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil

import ferryq
from benchmarks import workload
from benchmarks.trial import arguments, fresh_trial, seconds, show
from tests.support import databases

DRAINED = 100_000
COMMAND = [sys.executable, "-m", "ferryq"]

# A process of its own, so that its peak memory is the worker's alone.
TIMED_WORKER = """
import sys, time, ferryq
database, insert, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
app = ferryq.App(database)

@app.queue("orders").transacted()
def write(message, tx):
    tx.execute(insert, (message.body["id"], message.body["account"], message.body["cents"]))

started = time.perf_counter()
with app.worker() as worker:
    while worker.report.handled < count:
        time.sleep(0.01)
    print(worker.report.handled / (time.perf_counter() - started))
"""
IDLE_WORKER = """
import sys, ferryq
app = ferryq.App(sys.argv[1])
for n in range(50):
    app.queue(f"queue {n}").handler()(print)
app.worker().run()
"""


def run_watched(*command):
    """Its output, and its peak resident memory in MB."""
    with tempfile.TemporaryFile() as output:
        process, peak = psutil.Popen(command, stdout=output), 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        assert process.returncode == 0, command
        output.seek(0)
        return output.read(), peak / 1e6


def drain_some(trial):
    command = [sys.executable, "-c", TIMED_WORKER, trial.database, trial.insert, str(DRAINED)]
    rate, memory = run_watched(*command)
    return float(rate), memory


def fill(trial, count, **options):
    orders = (trial.orders[n % DRAINED] for n in range(count))
    items = (ferryq.Outgoing(order, priority=workload.priority_of(order)) for order in orders)
    trial.queue.send_many(items, **options)


def backlog(kind, waiting):
    def drains(trial, refill):
        measured = []
        for _ in range(3):
            fill(trial, refill)
            measured.append(drain_some(trial))
        return statistics.median(rate for rate, _ in measured), max(mb for _, mb in measured)

    with fresh_trial(kind, DRAINED) as trial:
        normal, _ = drains(trial, DRAINED)
        fill(trial, waiting // 10, delay=86400)
        rate, _ = drains(trial, DRAINED)
        yield f"Drain beside {waiting // 10:,} delayed", f"{rate / normal:.0%} of normal"
    with fresh_trial(kind, DRAINED) as trial:
        fill(trial, waiting)
        first = seconds(trial.queue.stats, times=1)
        yield f"stats() on {waiting:,}", f"{seconds(trial.queue.stats):.2f} s; first {first:.2f} s"
        rate, memory = drains(trial, 0)
        yield (
            f"Drain with {waiting:,} waiting",
            f"{rate / normal:.0%} of normal, in {memory:.0f} MB",
        )


def big_file(kind, _):
    with fresh_trial(kind, 1) as trial, tempfile.TemporaryDirectory() as directory:
        line = json.dumps({"note": "x" * 987}) + "\n"
        with (path := Path(directory, "big.jsonl")).open("w") as file:
            file.writelines(line for _ in range(10**9 // len(line)))
        _, memory = run_watched(*COMMAND, "send", "orders", path, "--database", trial.database)
        yield "`ferryq send` of 1 GB", f"{memory:.0f} MB"


def start_up(kind, _):
    def of(*command):
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True), 9) * 1000

    bare = of(sys.executable, "-c", "pass")
    yield "`import ferryq`", f"{of(sys.executable, '-c', 'import ferryq') - bare:.0f} ms"
    with fresh_trial(kind, 1000) as trial:
        trial.send()
        yield "`ferryq stats`", f"{of(*COMMAND, 'stats', '--database', trial.database):.0f} ms"


def idling(kind, _, period=20):
    with fresh_trial(kind, 1) as trial:
        on_postgres = kind == "postgres"
        worker = psutil.Popen([sys.executable, "-c", IDLE_WORKER, trial.database])
        time.sleep(3)
        family, queries = [worker, *worker.children()], set()
        before, until = cpu_seconds(family), time.monotonic() + period
        with databases.connect(trial.database) if on_postgres else nullcontext() as watcher:
            while time.monotonic() < until:
                time.sleep(0.02)
                queries.update(watcher.execute(LATEST_QUERIES) if watcher else ())
        share = (cpu_seconds(family) - before) / period
        recent = [started for _, started in queries if started > time.time() - period]
        worker.terminate()
        worker.wait()
        rate = f", {len(recent) / period:.2f} queries a second" if on_postgres else ""
        yield "An idle worker on 50 queues", f"{share:.2%} of a core{rate}"


LATEST_QUERIES = """
    select pid, date_part('epoch', query_start) from pg_stat_activity
    where backend_type = 'client backend' and pid <> pg_backend_pid()
"""


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main():
    options, rows = arguments(__doc__, messages=10_000_000), []
    for kind in options.database:
        for case in (start_up, idling, backlog, big_file):
            for row in case(kind, options.messages) if options.wants(case.__name__) else ():
                rows.append([kind, *row])
                print(*rows[-1], sep="\t", file=sys.stderr, flush=True)
    show(["Database", "Case", "Result"], rows)


if __name__ == "__main__":
    main()
