"""What a worker asks of its host and its server."""

import threading
import time
from contextlib import closing

import psycopg
import pytest

import ferryq
from tests.support.waiting import wait_until, wait_until_woken


def test_a_worker_claims_only_so_many_bytes(app, orders):
    running, release = threading.Event(), threading.Event()
    orders.transacted(batch=100)(lambda message, tx: (running.set(), release.wait(20)))
    orders.send_many([bytes(4 * 2**20)] * 20)
    with app.worker():
        assert running.wait(20)
        claimed = orders.stats().running
        release.set()
    assert 1 <= claimed <= 16


def test_an_idle_worker_on_50_queues_makes_one_query_a_second(postgres_url, note):
    others = """
        select pid, query_start from pg_stat_activity
        where datname = current_database() and pid <> pg_backend_pid()
            and backend_type = 'client backend' and query_start > %s
    """

    def is_quiet_for_a_while():
        began, queries = time.monotonic(), set()
        [(since,)] = watcher.execute("select now()")
        while time.monotonic() - began < 2.5:
            queries.update(watcher.execute(others, [since]))
            time.sleep(0.01)
        return len(queries) <= time.monotonic() - began + 1

    with closing(ferryq.App(postgres_url)) as app, psycopg.connect(postgres_url) as watcher:
        watcher.autocommit = True
        for n in range(50):
            app.queue(f"queue {n}").transacted()(note)
        with app.worker() as worker:
            app.queue("queue 0").send("shows that the worker has started")
            wait_until(lambda: worker.report.handled)
            wait_until(is_quiet_for_a_while)  # It is idle once that message is in its history.


@pytest.mark.parametrize("listens", [False, True], ids=["polling", "listen_url"])
def test_a_worker_behind_a_pooler_hears_of_sends(pgbouncer_url, postgres_url, note, seen, listens):
    def exchange():
        seen.clear()
        orders.send("tea")
        wait_until(lambda: seen and not orders.stats().running)

    with closing(ferryq.App(pgbouncer_url, listen_url=postgres_url if listens else None)) as app:
        orders = app.queue("orders")
        orders.transacted()(note)
        with app.worker():
            if listens:
                wait_until_woken(exchange)
            else:
                exchange()
                exchange()
