"""Connections that go silent, only seem to, or never come free.

Each scenario lasts as long as the timeout that it is about, so they all run side by side.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest

import ferryq
from ferryq.storage.postgres.driver import LAST_CHANCE, SILENCE_TIMEOUT
from tests.support import pgbouncer
from tests.support.databases import execute
from tests.support.postgres import database_name
from tests.support.proxy import Proxy
from tests.support.requirements import require
from tests.support.waiting import wait_until

LONGER_THAN_SILENCE = SILENCE_TIMEOUT + LAST_CHANCE + 2


@contextmanager
def proxied(url):
    with Proxy(int(psycopg.conninfo.conninfo_to_dict(url)["port"])) as proxy:
        yield proxy, proxy.in_front_of(url)


def running_out_of_connections_names_the_setting(url, _):
    app = ferryq.App(url, max_connections=1)
    with closing(app), app.transaction(), ThreadPoolExecutor() as threads:
        refusal = threads.submit(app.queue("jobs").send, "tea").exception()
    assert isinstance(refusal, ferryq.Unavailable)
    assert "raise max_connections from 1" in str(refusal)


def a_worker_replaces_connections_that_go_silent(url, direct_url):
    execute(direct_url, "create table done (item integer primary key)")
    with closing(ferryq.App(direct_url)) as sender:
        sender.queue("jobs").send_many(range(3))
    attempts = []
    with proxied(url) as (proxy, url), closing(ferryq.App(url)) as app:

        @app.queue("jobs", attempts=1).transacted()
        def handle(message, tx):
            assert tx.execute("insert into done values (%s)", [message.body]).rowcount
            attempts.append(message.attempt)
            if len(attempts) == 1:
                proxy.go_silent()

        with app.worker() as worker:
            wait_until(lambda: worker.report.handled == 3, 90)
    assert (set(attempts), execute(direct_url, "select count(*) from done")) == ({1}, [(3,)])


def a_listener_that_goes_silent_listens_again(url, _):
    def backends(last_query):
        running = "select pid from pg_stat_activity where datname = ? and query ~ ?"
        return set(execute(url, running, [database_name(url), last_query]))

    with (
        proxied(url) as (proxy, listen_url),
        closing(ferryq.App(url, listen_url=listen_url)) as app,
    ):
        app.queue("jobs").handler()(lambda message: None)
        with app.worker():
            first = wait_until(lambda: backends("^listen|^$"))
            proxy.go_silent()
            wait_until(lambda: backends("^listen") - first, 90, pause=0.5)


def a_slow_statement_is_not_taken_for_silence(url, _):
    with closing(ferryq.App(url)) as app:
        jobs, attempts = app.queue("jobs", attempts=1), []

        @jobs.transacted()
        def handle(message, tx):
            attempts.append(message.attempt)
            assert len(attempts) == 1
            tx.execute("select pg_sleep(%s)", [LONGER_THAN_SILENCE])

        jobs.send("tea")
        assert (app.drain().handled, attempts) == (1, [1])


def a_wait_for_a_lock_is_not_taken_for_silence(url, direct_url):
    with closing(ferryq.App(url)) as app, ThreadPoolExecutor() as threads:
        jobs = app.queue("jobs")
        jobs.stats()
        with psycopg.connect(direct_url) as rival:
            rival.execute("lock table ferryq_messages")
            send = threads.submit(jobs.send, "tea")
            time.sleep(LONGER_THAN_SILENCE)
        send.result()
        assert jobs.stats().ready == 1


ON_EITHER_ROUTE = [
    a_worker_replaces_connections_that_go_silent,
    a_slow_statement_is_not_taken_for_silence,
    a_wait_for_a_lock_is_not_taken_for_silence,
]
CASES = [
    *((scenario, route) for scenario in ON_EITHER_ROUTE for route in ("direct", "pooled")),
    (a_listener_that_goes_silent_listens_again, "direct"),
    (running_out_of_connections_names_the_setting, "direct"),
]


@pytest.fixture(scope="module")
def outcomes(postgres):
    """Starts each case on a database of its own."""
    with ExitStack() as servers, ThreadPoolExecutor(len(CASES)) as side_by_side:
        routes = {"direct": lambda url: url}
        if pgbouncer.find_binary():
            routes["pooled"] = servers.enter_context(pgbouncer.PgBouncer(postgres)).pooled

        def start(scenario, route):
            servers.callback(postgres.drop_database, url := postgres.create_database())
            return side_by_side.submit(scenario, routes[route](url), url)

        yield {case: start(*case) for case in CASES if case[1] in routes}


@pytest.mark.parametrize(("scenario", "route"), CASES)
def test_that(outcomes, scenario, route):
    require((scenario, route) in outcomes, pgbouncer.HOW_TO_INSTALL)
    outcomes[scenario, route].result()
