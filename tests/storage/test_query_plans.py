"""The work of each frequent statement must follow the batch, not the backlog."""

from contextlib import closing
from functools import partial

import pytest

import ferryq
from ferryq.policy.lanes import Take
from ferryq.storage import counting, order_keys, settlement, upkeep
from ferryq.storage.database import atomically, lending
from ferryq.storage.rows import Setback

BACKLOG = 20_000
ROWS_READ = """
    select sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid))
    from pg_class where relname ~ '^ferryq[_]'
"""


@pytest.fixture
def source(app):
    with closing(app.store.source(lease=60)) as source:
        source.join({})
        yield source


def effort(source, work):
    """The rows that PostgreSQL read, or the tens of steps that SQLite took, for `work(link)`."""
    with source.database.link() as link, lending(link):
        if link.database.single_writer:
            steps = []
            link.connection.set_progress_handler(lambda: steps.append(1), 10)
            work(link)
            link.connection.set_progress_handler(None, 0)
            return len(steps)
        with atomically(link):
            before = link.value(ROWS_READ)
            work(link)
            return link.value(ROWS_READ) - before


def one_cycle(source, link):
    """All that a worker does for a batch of ten."""
    source.pulse(["orders"])
    source.survey("orders", None, 1)
    source.tenants("orders", None, 0, "", 10)
    rows = source.claim("orders", [Take(0, "", 0, 10)], None, 10, 10**6, durable=True)
    assert len(rows) == 10
    with source.transaction():
        settlement.acknowledge(link, "orders", rows[:4])
        settlement.release(link, "orders", rows[4:7])
        settlement.set_back(link, "orders", [Setback(row, True, 60, "no") for row in rows[7:]])
        settlement.release_claims(link, 1, 2, lapsed=True)
        order_keys.touch(link, [("orders", "key", 0)])
        order_keys.admit(link, "orders")
        upkeep.promote(link, "orders")
        upkeep.sweep(link)


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_claim_and_its_settlement_read_only_their_own_rows(app, sql, source, statistics):
    orders = app.queue("orders")
    sql("analyze")
    for _ in range(8):  # so that plans are cached while the table is tiny
        orders.send_many(range(10))
        with source.database.link() as link, lending(link):
            one_cycle(source, link)
    for options in ({}, {"delay": 600}, {"order_key": "key"}, {"ttl": 600, "tenant": "big"}):
        orders.send_many(range(BACKLOG), **options)
    orders.send_many(ferryq.Outgoing(n, id=f"id {n}", priority=-1) for n in range(BACKLOG))
    if statistics == "fresh":
        sql("analyze")
    assert 0 < effort(source, partial(one_cycle, source)) < BACKLOG / 10


def test_a_long_line_is_not_read_when_the_statistics_know_of_none(app, sql, source):
    def claim_six_of_the_line(link):
        order_keys.admit(link, "orders")
        heads = source.claim("orders", [Take(1, "", 0, 1)], None, 1, 10**6, durable=True)
        assert len(source.claim_successors("orders", heads, 5, lambda _: True)) == 5

    orders = app.queue("orders")
    orders.send_many(ferryq.Outgoing(n, order_key=f"{n:0100}") for n in range(BACKLOG))
    while source.advance("orders"):
        pass
    sql("vacuum" if source.database.single_writer else "vacuum full")
    sql("analyze")
    orders.send_many(range(BACKLOG // 4), order_key="long", priority=1)
    assert 0 < effort(source, claim_six_of_the_line) < BACKLOG / 10


@pytest.mark.parametrize("keyed", [False, True])
def test_a_quiet_queue_does_not_read_the_one_backlog_in_the_statistics(app, sql, source, keyed):
    backlog = (ferryq.Outgoing(n, order_key=str(n) if keyed else None) for n in range(BACKLOG))
    app.queue("unattended").send_many(backlog)
    sql("analyze")
    app.queue("orders").send_many(range(10))
    assert 0 < effort(source, partial(one_cycle, source)) < BACKLOG / 10


@pytest.mark.parametrize("delay", [None, 600])
def test_stats_do_not_read_another_queues_backlog(app, sql, source, delay):
    app.queue("unattended").send_many(range(BACKLOG), delay=delay)
    sql("analyze")
    app.queue("orders").send_many(range(10), tenant="north")
    assert 0 < effort(source, lambda link: counting.census(link, ["orders"])) < BACKLOG / 10
