"""Real processes on one database: starting at once, competing, waking, forking and stopping."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferryq
from tests.support.waiting import wait_until, wait_until_woken


def start_together(processes):
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)


def test_processes_that_start_at_once_create_the_tables_once(spawn, orders, ledger, sql):
    sql("insert into ledger (item) values ('untouched')")
    code = """
        app.queue("orders", priority_rules={"vip = TRUE": "high"})
        input("ready\\n")
        orders.send("tea", properties={"vip": True})
    """
    processes = [spawn(code) for _ in range(6)]
    start_together(processes)
    assert [process.wait(60) for process in processes] == [0] * 6
    assert (orders.stats().by_priority["high"].ready, ledger.items) == (6, ["untouched"])


def test_tables_from_a_newer_release_are_refused(orders, another_app, sql):
    orders.send("tea")
    sql("update ferryq_meta set version = version + 1")
    with pytest.raises(ferryq.StorageError, match="upgrade Ferryq"):
        another_app().queue("orders").send("cake")


def test_competing_processes_commit_each_message_once(spawn, orders, sql):
    sql("create table handled (n integer, pid integer)")
    orders.send_many(range(1500))
    code = """
        import os, time

        @orders.transacted(batch=20, concurrent=True)
        def record(message, tx):
            tx.execute(f"insert into handled values ({message.body}, {os.getpid()})")
            time.sleep(0.0005)

        input("ready\\n")
        print(app.drain(concurrency=2).handled)
    """
    processes = [spawn(code) for _ in range(3)]
    start_together(processes)
    assert sum(int(process.stdout.readline()) for process in processes) == 1500
    [(rows, messages, workers)] = sql(
        "select count(*), count(distinct n), count(distinct pid) from handled"
    )
    assert rows == messages == 1500
    assert workers > 1


def test_a_send_from_another_process_wakes_a_worker(app, orders, spawn, note, seen, stored):
    orders.transacted()(note)
    sender = spawn("while True: orders.send(input())")

    def exchange():
        seen.clear()
        print("tea", file=sender.stdin, flush=True)
        wait_until(lambda: seen and not stored())

    with app.worker():
        wait_until_woken(exchange)


def test_an_app_is_safe_across_threads(app, orders):
    with ThreadPoolExecutor(20) as threads:
        ids = set(threads.map(orders.send, range(200)))
    assert len(ids) == orders.stats().ready == 200


def test_an_app_is_safe_across_fork(spawn, orders):
    parent = spawn("""
        import os

        orders.send("before")
        for _ in range(3):
            if not os.fork():
                break
        for n in range(10):
            orders.send(n)
    """)
    parent.stdout.read()
    assert orders.stats().ready == 41


def test_a_handler_that_outlasts_its_lease_keeps_its_message(app, another_app, form, seen):
    rival = another_app()
    for each in (app, rival):
        getattr(each.queue("orders", lease=0.8), form)()(
            lambda message, tx=None: (seen.append(message.body), time.sleep(1.5))
        )
    with app.worker() as first, rival.worker() as second:
        app.queue("orders").send("tea")
        wait_until(lambda: first.report.handled + second.report.handled)
    assert seen == ["tea"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_commits_what_is_done_and_releases_the_rest(spawn, orders, ledger, number):
    orders.send_many(range(100))
    worker = spawn(f"""
        import os, time

        @orders.transacted()
        def record(message, tx):
            tx.execute(f"insert into ledger (item) values ({{message.body}})")
            if message.body == 3:
                os.kill(os.getpid(), {number:d})
            time.sleep(0.1 * (message.body >= 3))

        app.worker().run()
    """)
    assert worker.wait(30) == 0
    done = len(ledger.items)
    assert 4 <= done < 50
    assert [(it.body, it.attempt) for it in orders.peek(None)] == [(n, 0) for n in range(done, 100)]


@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (600, 2)], ids=["grace", "second signal"])
def test_a_stuck_handler_is_given_up_uncharged(spawn, orders, ledger, form, grace, signals):
    orders.send_many(range(3))
    worker = spawn(f"""
        import time

        @orders.{form}()
        def stuck(message, tx=None):
            if tx:
                tx.execute("insert into ledger (item) values ('unfinished')")
            print("running")
            time.sleep(600)

        app.worker(concurrency=1, grace={grace}).run()
    """)
    worker.stdout.readline()
    for number in (signal.SIGINT, signal.SIGTERM)[:signals]:
        worker.send_signal(number)
    assert worker.wait(30) == 0
    assert ([letter.attempt for letter in orders.peek()], ledger.items) == ([0, 0, 0], [])


def test_a_child_that_a_handler_forks_can_be_terminated(spawn, orders):
    orders.send("tea")
    worker = spawn("""
        import os, signal

        @orders.handler()
        def fork(message):
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        app.drain()
    """)
    assert int(worker.stdout.readline()) == -signal.SIGTERM
