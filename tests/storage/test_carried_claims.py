"""On PostgreSQL the next claim travels with a batch's commit."""

from contextlib import closing

import pytest

import ferryq
from tests.support.databases import execute
from tests.support.waiting import wait_until

BEHIND_THE_COMMIT = b"commit and chain"
READY_AND_IDLE = b"Z\0\0\0\5I"


@pytest.fixture
def jobs(url, proxy):
    execute(url, "create table things (place serial, n integer)")
    with closing(ferryq.App(proxy.in_front_of(url))) as app:
        queue = app.queue("jobs", attempts=1)
        queue.send_many(range(60))
        yield queue


def write(message, tx):
    """Waits for its answer, which gives the worker's loop the time to plan a claim."""
    tx.execute("insert into things (n) values (%s) returning n", [message.body]).fetchone()


def things(url):
    return [n for (n,) in execute(url, "select n from things order by place")]


def test_the_next_claim_commits_in_the_batchs_own_round_trip(jobs, url, proxy):
    jobs.transacted(batch=10)(write)
    proxy.cut_at(BEHIND_THE_COMMIT, delivered=True, answer_ends=READY_AND_IDLE)
    proxy.latency = 0.002
    with jobs.app.worker():
        wait_until(lambda: len(things(url)) >= 60 and not jobs.stats().running)
    # The answer was lost, so the worker had to take back a claim that it never saw.
    assert (proxy.cuts, things(url)) == (1, list(range(60)))


def test_a_claim_that_is_refused_costs_the_batch_nothing(jobs, url):
    @jobs.transacted(batch=10)
    def outdate_the_worker(message, tx):
        write(message, tx)
        if message.body % 10 == 9:
            tx.execute("update ferryq_meta set revision = revision + 1")

    report = jobs.app.drain()
    assert (things(url), report.failed, report.commits) == (list(range(60)), 0, 6)


def test_a_batch_that_cannot_commit_claims_nothing(jobs, url):
    execute(url, "alter table things add unique (n) deferrable initially deferred")
    execute(url, "insert into things (n) values (25)")
    jobs.transacted(batch=10)(write)
    report = jobs.app.drain()
    assert things(url) == [25, *range(25), *range(26, 60)]
    assert (report.dead, jobs.stats().running) == (1, 0)


@pytest.mark.parametrize("url", ["postgres_url"], indirect=True)
def test_a_claim_that_commits_long_after_its_connection_broke_is_taken_back(jobs, url, proxy):
    execute(url, "create function a_while() returns void as 'select pg_sleep(2.5)' language sql")
    proxy.rewrites[BEHIND_THE_COMMIT] = b"select a_while()"
    proxy.cut_at(b"a_while", delivered=True)
    at_work = "select pid from pg_stat_activity where query like '%%select a_while()'"

    @jobs.transacted(batch=10)
    def leave_rows_for_the_late_claim(message, tx):
        if proxy.cuts:
            wait_until(lambda: not execute(url, at_work))
        write(message, tx)

    with jobs.app.worker():
        wait_until(lambda: len(things(url)) >= 60 and not jobs.stats().running)
    assert (proxy.cuts, sorted(things(url))) == (1, list(range(60)))
