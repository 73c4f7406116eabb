"""A dead or frozen worker loses its messages. A slow one keeps them."""

import ctypes
import glob
import json
import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

import ferryq
from tests.faults.scene import SHORT_LEASE, record
from tests.support.requirements import require
from tests.support.waiting import wait_until

TEN_LEASES = 10 * SHORT_LEASE
LONGEST_STALL = 7.0


def hang_once(stage, message, tx):
    stage.write(tx, message.body)
    if message.body == 5 and stage.is_first("hung"):
        time.sleep(600)


def test_with_default_settings_work_resumes_within_20_seconds(sqlite_scene, postgres_scene):
    def seconds_to_resume(scene):
        scene.queue.send_many(range(10))
        victim = scene.worker(hang_once, queue={})
        scene.wait_for("hung")
        victim.kill()
        killed_at = time.monotonic()
        scene.worker(hang_once, queue={})
        scene.wait_until_settled()
        assert scene.done == list(range(10))
        return time.monotonic() - killed_at

    with ThreadPoolExecutor() as side_by_side:
        assert max(side_by_side.map(seconds_to_resume, [sqlite_scene, postgres_scene])) < 20


def freeze_once(stage, message, tx):
    if tx:
        tx.execute("update done set item = item + 1")
    if stage.is_first("started"):
        signal.raise_signal(signal.SIGSTOP)
        stage.note("resumed")
        if not tx:
            raise RuntimeError("too late to count")


def test_a_frozen_transaction_is_ended_and_commits_nothing(postgres_scene):
    scene = postgres_scene
    scene.sql("insert into done values (0)")
    scene.queue.send("increment")
    frozen = scene.worker(freeze_once)
    wait_until(lambda: frozen.frozen)

    other = scene.worker(freeze_once)  # It needs the row that the frozen one has locked.
    scene.wait_until_settled()
    other.stop()
    frozen.resume()
    scene.wait_for("resumed")
    assert scene.done == [1]

    scene.queue.send("increment")  # The resumed worker is of use again.
    scene.wait_until_settled()
    assert frozen.stop() == 0
    assert scene.done == [2]


def test_with_no_other_worker_the_server_ends_a_frozen_transaction(postgres_scene):
    scene = postgres_scene
    scene.sql("insert into done values (0)")
    scene.queue.send("increment")
    frozen = scene.worker(freeze_once, timeout=0.5)
    wait_until(lambda: frozen.frozen)

    assert scene.sql("select item from done for update") == [(0,)]
    assert frozen.frozen


def test_a_frozen_sqlite_transaction_keeps_the_write_lock_and_takes_effect_once(sqlite_scene):
    scene = sqlite_scene
    scene.sql("insert into done values (0)")
    scene.queue.send("increment")
    frozen = scene.worker(freeze_once)
    wait_until(lambda: frozen.frozen)
    other = scene.worker(freeze_once)
    wait_until(lambda: lease_end(scene, frozen) < time.time() - SHORT_LEASE)
    frozen.resume()

    scene.wait_until_settled()
    assert (frozen.stop(), other.stop()) == (0, 0)
    assert scene.done == [1]


def test_a_batch_commits_nothing_if_another_worker_has_finished_one_of_its_messages(scene):
    @scene.queue.transacted()
    def handle(message, tx):
        scene.write(tx, message.body)
        scene.note(f"ran {message.body}")
        if scene.on_postgres:
            scene.sql("delete from ferryq_messages where id = 'taken'")

    scene.queue.send_many([0, ferryq.Outgoing(1, id="taken"), 2])
    if not scene.on_postgres:  # No rival can write during a batch, so it acts just after the claim.
        scene.sql(
            "create trigger rival after update of claim on ferryq_messages "
            "begin delete from ferryq_messages where seq = new.seq and id = 'taken'; end"
        )
    scene.app.drain()
    assert scene.noted("ran 1")
    assert scene.done == [0, 2]


def test_a_resumed_worker_cannot_settle_what_another_has_finished(scene):
    scene.queue.send("once")
    options = {"plain": True, "queue": {"lease": SHORT_LEASE, "attempts": 1}}
    frozen = scene.worker(freeze_once, **options)
    wait_until(lambda: frozen.frozen)
    other = scene.worker(freeze_once, **options)
    scene.wait_until_settled()
    other.stop()

    scene.queue.send("a newcomer, which may get the same key", delay=3600)
    frozen.resume()
    scene.wait_for("resumed")
    assert frozen.stop() == 0
    stats = scene.queue.stats()
    assert (stats.delayed, stats.dead) == (1, 0)


def die_at_seven(stage, message, tx):
    if message.body == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    stage.write(tx, message.body)


def test_a_message_that_kills_its_process_is_the_only_dead_letter(scene):
    scene.queue.send_many(range(20))
    options = {"queue": {"lease": 0.5, "attempts": 1}}
    worker = scene.worker(die_at_seven, **options)

    def supervised_to_the_end():
        nonlocal worker
        if worker.exit_code is not None:
            worker = scene.worker(die_at_seven, **options)
        return scene.queue.dead_letters()

    [letter] = wait_until(supervised_to_the_end, 60)
    scene.wait_until_settled()
    assert (letter.body, letter.attempt) == (7, 1)
    assert "died" in letter.reason
    assert scene.done == [number for number in range(20) if number != 7]
    assert scene.queue.stats().dead == 1


def compute(gate):
    while not select.select([gate], [], [], 0)[0]:
        for _ in range(1_000_000):
            pass


def sleep(gate):
    os.read(gate, 1)


def hold_the_gil(gate):
    ctypes.PyDLL(None).read(gate, ctypes.create_string_buffer(1), 1)


def take_long(stage, message, tx):
    gate = os.open(stage.directory / "gate", os.O_RDWR)
    if stage.is_first("started"):
        {"sleep": sleep, "compute": compute, "C call": hold_the_gil}[message.body](gate)


def lease_end(scene, process):
    [end] = [
        scene.app.store.database.lease_end(id, end)
        for id, end, details in scene.sql("select id, expires_at, details from ferryq_workers")
        if json.loads(details)["pid"] == process.pid
    ]
    return end


@contextmanager
def rival(database):
    """A worker that recovers lapsed leases. Its clock lags, to forgive the machine's own stalls."""
    with closing(ferryq.App(database)) as app:
        app.store.database.skew.seconds = -LONGEST_STALL
        app.queue("other", lease=600).handler()(print)
        with app.worker():
            yield


def test_a_handler_that_runs_for_ten_leases_starts_once(postgres, tmp_path, scene_on):
    cases = [("sleep", True), ("sleep", False), ("C call", True), ("C call", False)]
    running = {}
    with ExitStack() as rivals:
        for number, (how, plain) in enumerate([*cases, ("compute", True)]):
            for database in (str(tmp_path / f"{number}.db"), postgres.create_database()):
                scene = scene_on(database)
                os.mkfifo(scene.directory / "gate")
                scene.queue.send(how)
                rivals.enter_context(rival(database))
                worker = scene.worker(take_long, plain=plain, timeout=600)
                scene.wait_for("started")
                running[how, plain, database] = scene, worker, time.time() + TEN_LEASES

        for case, (scene, worker, until) in running.items():
            while (end := lease_end(scene, worker)) < until + SHORT_LEASE:
                assert time.time() - LONGEST_STALL < end < time.time() + 2 * SHORT_LEASE, case
                time.sleep(0.05)
            (scene.directory / "gate").write_text("open")
            scene.wait_until_settled()
            assert scene.noted("started") == [worker.pid], case


def note_connected_children(stage, message, tx):
    port = urlsplit(stage.database).port
    for child in psutil.Process().children():
        if any(each.raddr and each.raddr.port == port for each in child.net_connections()):
            stage.note("renewer connected")


def test_no_handler_starts_before_a_short_lease_can_be_renewed(postgres_scene):
    postgres_scene.queue.send("at once")
    postgres_scene.worker(note_connected_children, plain=True)
    postgres_scene.wait_until_settled()
    assert postgres_scene.noted("renewer connected")


SKEWED_HOST = """
import sys, time, ferryq
app = ferryq.App(sys.argv[1])
jobs = app.queue("jobs", lease=1)
jobs.handler()(lambda message: print(message.body, flush=True))
print(round(time.time()), flush=True)
with app.worker():
    jobs.send("in a minute", delay=60)
    jobs.send("in a moment", delay=0.3, ttl=60)
    sys.stdin.read()
"""


def hold(stage, message, tx):
    stage.note("holding")
    time.sleep(600)


@pytest.mark.parametrize("minutes", [-10, +10])
def test_a_host_with_a_wrong_clock_agrees_on_leases_and_delays(postgres_scene, minutes):
    libraries = glob.glob("/usr/lib*/**/faketime/libfaketimeMT.so.1")
    require(libraries, "needs libfaketime: `apt install libfaketime`")
    scene = postgres_scene
    scene.queue.send("held", kind="held")
    holder = scene.worker(hold, plain=True, kind="held")
    scene.wait_for("holding")

    skew = {"FAKETIME": f"{minutes:+}m", "DONT_FAKE_MONOTONIC": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", SKEWED_HOST, scene.database],
        env={**os.environ, **skew, "LD_PRELOAD": libraries[0]},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as host:
        assert int(host.stdout.readline()) - time.time() == pytest.approx(60 * minutes, abs=30)
        assert host.stdout.readline() == "in a moment\n"
        workers = set(scene.sql("select id from ferryq_workers"))
        # Once every lease has been renewed past its old end, any that would lapse has done so.
        [(latest,)] = scene.sql("select max(expires_at) from ferryq_workers")
        earliest = "select min(expires_at) from ferryq_workers"
        wait_until(lambda: scene.sql(earliest)[0][0] > latest + SHORT_LEASE)
        assert set(scene.sql("select id from ferryq_workers")) == workers
        assert len(workers) == 2
        [waiting] = scene.queue.peek(state="delayed")
        assert waiting.since.timestamp() - time.time() == pytest.approx(45, abs=15)

        holder.kill()
        assert host.stdout.readline() == "held\n"


def test_a_worker_that_is_killed_leaves_no_process_behind(scene):
    scene.queue.send(1)
    worker = scene.worker(record)
    scene.wait_until_settled()
    children = psutil.Process(worker.pid).children(recursive=True)
    worker.kill()

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert children
    wait_until(lambda: all(map(has_ended, children)))
