"""The work of each frequent statement must follow the batch, not the backlog."""

from contextlib import closing, contextmanager, nullcontext
from functools import partial

import pytest

import ferryq
from ferryq.model.causes import DeadFilter
from ferryq.model.claims import Take
from ferryq.model.letters import Death
from ferryq.model.places import Limits, Seating
from ferryq.model.rate import Rate
from ferryq.model.rows import Failure
from ferryq.storage import cancelling, counting, editing, maintenance, order_keys, settlement
from ferryq.storage.connection import CurrentTransaction, atomically, innermost
from ferryq.storage.dead_letters import DeadLetters
from ferryq.storage.limits import Limiter
from ferryq.storage.queries import query

BACKLOG = 20_000
JIT_ABOVE_COST = 100_000
ROWS_READ = """
    select sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid))
    from pg_class where relname ~ '^ferryq[_]'
"""


@pytest.fixture
def source(app):
    with closing(app.store.source(lease=60)) as source:
        source.coordinator.join({})
        yield source


@contextmanager
def one_connection(source):
    """Has all of the source's statements run on the connection that it yields."""
    with source.database.connection() as connection:
        token = innermost.set(CurrentTransaction(connection, None))
        try:
            yield connection
        finally:
            innermost.reset(token)


def effort(source, work):
    """The rows that PostgreSQL read, or the tens of steps that SQLite took, to do the work."""
    with one_connection(source) as connection:
        if connection.database.single_writer:
            steps = []
            connection.driver.set_progress_handler(lambda: steps.append(1), 10)
            work(connection)
            connection.driver.set_progress_handler(None, 0)
            return len(steps)
        with atomically(connection):
            before = connection.execute(ROWS_READ, {}).rows[0][0]
            work(connection)
            return connection.execute(ROWS_READ, {}).rows[0][0] - before


def one_cycle(source, connection):
    """All that a worker does for a batch of ten."""
    source.heartbeat(["orders"])
    source.heads("orders", None, 1)
    source.ready.tenants("orders", None, 0, "", 10)
    rows = source.claim("orders", [Take(0, "", 0, 10)], None, 10, 10**6, durable=True)
    assert len(rows) == 10
    with source.coordinator.transaction():
        settlement.acknowledge(connection, "orders", rows[:4])
        settlement.release(connection, "orders", rows[4:7])
        settlement.fail(connection, "orders", [Failure(row, True, 60, "no") for row in rows[7:]])
        settlement.release_claims(connection, 1, 2, lapsed=True)
        order_keys.touch(connection, [("orders", "key", 0)])
        order_keys.admit(connection, "orders")
        maintenance.promote(connection, "orders")
        maintenance.sweep(connection)


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_claim_and_its_settlement_read_only_their_own_rows(app, sql, source, statistics):
    orders = app.queue("orders")
    sql("analyze")
    for _ in range(8):  # so that plans are cached while the table is tiny
        orders.send_many(range(10))
        with one_connection(source) as connection:
            one_cycle(source, connection)
    for options in ({}, {"delay": 600}, {"order_key": "key"}, {"ttl": 600, "tenant": "big"}):
        orders.send_many(range(BACKLOG), **options)
    orders.send_many(ferryq.Outgoing(n, id=f"id {n}", priority=-1) for n in range(BACKLOG))
    if statistics == "fresh":
        sql("analyze")
    assert 0 < effort(source, partial(one_cycle, source)) < BACKLOG / 10


def test_a_settlement_reads_none_of_the_other_claimed_rows(app, sql, source):
    app.queue("orders").send_many(range(BACKLOG))
    sql("analyze")  # while nothing is claimed
    held = source.claim("orders", [Take(0, "", 0, 5000)], None, 5000, 10**6, durable=True)

    def settle(connection):
        with source.coordinator.transaction():
            settlement.acknowledge(connection, "orders", held[:4])
            settlement.release(connection, "orders", held[4:7])
            cancelling.finish(connection, "orders", held[7:9])

    assert 0 < effort(source, settle) < len(held) / 10


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_claim_within_limits_passes_a_saturated_tenant_unread(app, sql, source, statistics):
    limiter = Limiter(source.ready, "orders", Limits(100, 1, Rate(0.001)), lump=1)

    def claim(connection, most=10):
        limiter.claimable("default", most, Seating())
        tenants, _ = limiter.tenants(None, 0, "", most)
        takes = [Take(0, tenant, 0, 1) for tenant in tenants]
        rows = limiter.claim(takes, None, most, 10**6, Seating(), durable=True)
        assert len(rows) == most
        claimed.extend(row.tenant for row in rows)

    orders, claimed = app.queue("orders"), []
    sql("analyze")
    orders.send_many(range(BACKLOG), tenant="big")
    orders.send_many(ferryq.Outgoing(n, tenant=f"small {n}") for n in range(BACKLOG // 2))
    claim(None, most=1)
    if statistics == "fresh":
        sql("analyze")
    assert 0 < effort(source, claim) < BACKLOG / 10
    assert claimed.count("big") == 1


def test_a_long_line_is_not_read_when_the_statistics_know_of_none(app, sql, source):
    def claim_six_of_the_line(connection):
        order_keys.admit(connection, "orders")
        heads = source.claim("orders", [Take(1, "", 0, 1)], None, 1, 10**6, durable=True)
        assert len(source.ready.claim_successors("orders", heads, 5, lambda _: True)) == 5

    orders = app.queue("orders")
    orders.send_many(ferryq.Outgoing(n, order_key=f"{n:0100}") for n in range(BACKLOG))
    while source.promote("orders"):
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
    assert (
        0
        < effort(source, lambda connection: counting.census(connection, ["orders"]))
        < BACKLOG / 10
    )


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
@pytest.mark.parametrize("foreign", [{"kind": "new"}, {}, {"kind": "new", "tenant": "a"}])
def test_a_worker_reads_no_messages_of_kinds_that_it_lacks(app, sql, source, statistics, foreign):
    def claim_own(connection):
        assert [head.priority for head in source.heads("orders", kinds, 1)] == [0]
        assert source.ready.tenants("orders", kinds, 0, "", 10) == [""]
        rows = source.claim("orders", [Take(0, "", 0, 3)], kinds, 3, 10**6, durable=True)
        assert sorted(row.body for row in rows) == [b"0", b"1", b"2"]

    orders, kinds = app.queue("orders"), ["even", "odd"]
    sql("analyze")
    orders.send_many(range(BACKLOG // 2), **foreign)
    orders.send_many(range(BACKLOG // 2), priority=5, **foreign)
    orders.send_many(ferryq.Outgoing(n, kind=kinds[n % 2]) for n in range(BACKLOG // 2))
    if statistics == "fresh":
        sql("analyze")
    assert 0 < effort(source, claim_own) < BACKLOG / 20


def test_looking_for_an_id_reads_no_other_session(app, source):
    def look(connection):
        assert not editing.cancel(connection, "orders", "gone")
        assert editing.cancel(connection, "orders", "line 7")

    with app.transaction():
        for number in range(500):
            with app.queue("orders").session("cart") as cart:
                cart.send("tea", id=f"line {number}")
                cart.send("cake")
    assert 0 < effort(source, look) < 100


def test_urgent_messages_are_promoted_ahead_of_a_flood_without_reading_it(app, source):
    orders = app.queue("orders")
    orders.send_many(range(3 * BACKLOG), delay=10)
    orders.send_many(range(BACKLOG), delay=9999, priority="high")
    orders.send("urgent", delay=11, priority=1)
    source.database.skew.seconds += 20

    work = effort(source, lambda connection: maintenance.promote(connection, "orders"))

    assert 0 < work < 20 * maintenance.STEP
    assert [letter.body for letter in orders.peek(3)] == ["urgent", 0, 1]


@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_page_of_dead_letters_reads_only_its_own_rows(app, sql, source, statistics):
    def look(connection):
        dead = DeadLetters(partial(nullcontext, connection), app.store.access.catalog, "orders")
        for newest_first in (True, False):
            page = dead.listed(DeadFilter(), 10, newest_first=newest_first, after=middle)
            assert len(list(page)) == 10
        assert dead.summary(DeadFilter(cause="rare")).messages == 1

    sql("analyze")
    app.queue("orders").send_many(range(BACKLOG))
    # As in a real flood, they die at different times, and nearly all of one cause.
    sql("update ferryq_messages set state = 4, ready_at = seq, cause = 'common'")
    [(seq,)] = sql("select min(seq) + ? from ferryq_messages", [BACKLOG // 2])
    sql("update ferryq_messages set cause = 'rare' where seq = ?", [seq])
    middle = Death(seq, seq)
    if statistics == "fresh":
        sql("analyze")
    assert 0 < effort(source, look) < BACKLOG / 10


@pytest.mark.parametrize("name", ["maintenance.heartbeat", "declarations.read"])
def test_postgresql_finds_no_routine_statement_worth_compiling(postgres_url, name):
    """Compiled at each heartbeat, a worker with sixteen queues had no time for anything else."""
    values = {"worker": 1, "until": 1.0, "fresh_enough": 1.0, "now": 1.0}
    with closing(ferryq.App(postgres_url)) as app, app.store.database.connection() as connection:
        statement = f"explain (format json) {query('postgres', 'public', name)}"
        queues = [f"queue {number}" for number in range(500)]
        [([plan],)] = connection.execute(statement, values | {"queues": queues}).rows
    assert plan["Plan"]["Total Cost"] < JIT_ABOVE_COST
