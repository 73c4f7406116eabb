"""The work of each frequent statement must follow the batch, not the backlog."""

from contextlib import contextmanager

import pytest

import ferryq
from ferryq.policy.lanes import Take
from ferryq.storage import order_keys, settlement, upkeep
from ferryq.storage.database import lending
from ferryq.storage.link import WORKERS
from ferryq.storage.rows import Setback

BACKLOG = 20_000
ROWS_READ = """
    select sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid))
    from pg_class where relname ~ '^ferryq[_]'
"""


@contextmanager
def effort(link, spent):
    """Appends the rows that PostgreSQL read, or the tens of steps that SQLite took."""
    if link.database.single_writer:
        steps = []
        link.connection.set_progress_handler(lambda: steps.append(1), 10)
        yield
        spent.append(len(steps))
    else:
        with link.database.transaction(WORKERS):
            before = link.value(ROWS_READ)
            yield
            spent.append(link.value(ROWS_READ) - before)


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
        order_keys.touch(link, [("orders", "key")])
        order_keys.admit(link, "orders")
        upkeep.promote(link, "orders")
        upkeep.sweep(link)


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_claim_and_its_settlement_read_only_their_own_rows(app, sql, statistics):
    orders = app.queue("orders")
    orders.stats()
    sql("analyze")
    source = app.store.source(lease=60)
    source.join({})
    with source.database.link() as link:
        for _ in range(8):  # so that plans are cached while the table is tiny
            orders.send_many(range(10))
            with lending(link):
                one_cycle(source, link)
        for options in ({}, {"delay": 600}, {"order_key": "key"}, {"ttl": 600, "tenant": "big"}):
            orders.send_many(range(BACKLOG), **options)
        orders.send_many(ferryq.Outgoing(n, id=f"id {n}", priority=-1) for n in range(BACKLOG))
        if statistics == "fresh":
            sql("analyze")
        spent = []
        with lending(link), effort(link, spent):
            one_cycle(source, link)
    source.close()
    assert 0 < spent[0] < BACKLOG / 10
