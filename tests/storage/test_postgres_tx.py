"""A `tx` sends its statements past psycopg's own machinery, and must not show it."""

import signal
import threading
from contextlib import closing, suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from psycopg.rows import dict_row, tuple_row
from psycopg.types.json import Jsonb, set_json_dumps

import ferryq
from tests.support.waiting import wait_until

INSERT = "insert into things values (%s, %s::text) on conflict do nothing"
VALUES = [1, 2**40, 2**70, None, "é'%s", b"\0", 0.5, Decimal("1.10"), True, [1, None], ["a"]]
VALUES += [date(2031, 1, 2), datetime(2031, 1, 2, tzinfo=UTC), UUID(int=7), Jsonb({"a": 1})]


@pytest.fixture
def database(postgres_url):
    return postgres_url


@pytest.fixture(autouse=True)
def things(sql):
    sql("create table things (n integer primary key, value text)")


def values_of_every_type(tx):
    return [tx.execute(INSERT, [n, value]).rowcount for n, value in enumerate(VALUES * 2)]


def counts_that_differ(tx):
    reports = []
    for n in range(20):
        cursor = tx.execute(INSERT, (n // 2, "new"))
        reports.append((cursor.rowcount, cursor.statusmessage, cursor.description))
        del cursor
    return reports


def kept_cursors(tx):
    counts_that_differ(tx)
    kept = [tx.execute(INSERT, (n, "kept")) for n in (0, 50, 50, 51)]
    counts = [cursor.rowcount for cursor in kept]
    return counts, kept[0].execute("select n from things order by n").fetchall(), kept[0].rowcount


def savepoints_rolled_back(tx):
    for n in range(0, 60, 20):
        with suppress(psycopg.errors.NotNullViolation), tx.transaction():
            for step in range(10):
                tx.execute(INSERT, [None if n + step == 29 else n + step, "inside"])
        for step in range(10, 20):
            tx.execute(INSERT, [n + step, "outside"])


def a_changed_table(tx):
    counts_that_differ(tx)
    tx.execute("alter table things add extra integer default 7")
    return values_of_every_type(tx)


def other_placeholders(tx):
    for n in range(10):
        tx.execute("insert into things values (%s, '%%s')", [n])
        tx.execute("insert into things values (%(n)s, %(n)s)", {"n": 100 + n})
        tx.execute("insert into things values (%b, %t)", [200 + n, "text"])
        assert len(tx.execute("select from things where n <= %s", [n]).fetchall()) == n + 1


def in_a_pipeline(tx):
    with tx.pipeline():
        for n in range(20):
            tx.execute(INSERT, [n, "piped"])
            tx.execute("select %s", [n]).fetchall()


def a_type_that_changes(tx):
    tx.execute("create table codes (code integer)")
    for change in ("alter table codes alter code type text", "drop table if exists nothing"):
        for n in range(4):  # so that no statement is run often enough for psycopg to prepare it
            tx.execute(f"insert into things values (%s + {n}) on conflict do nothing", [1])
        for _ in range(2):
            tx.execute("insert into codes values (%s)", ["007"])
        tx.execute(change, {"unused": 1})
    counts_that_differ(tx)
    return tx.execute("select * from codes").fetchall()


def settings_that_change(tx):
    for n in range(20):
        if n % 8 == 0:
            set_json_dumps(lambda _, n=n: str(n), tx)
            tx.row_factory = tuple_row if n % 16 == 0 else dict_row
        rows = tx.execute(INSERT, [n, Jsonb(None)]).execute("select 1 as one").fetchall()
        tx.execute("update things set value = value || %s where n = %s", [f"{rows}", n])
        tx.execute("update things set value = value || %s::text where n = %s", [Jsonb(None), n])


def many_at_once(tx):
    cursor = tx.cursor()
    cursor.executemany(INSERT, [(n // 2, "many") for n in range(100)])
    changed = cursor.rowcount
    cursor.executemany(INSERT, [])
    none = cursor.rowcount
    cursor.executemany(f"{INSERT} returning n", [(200, ""), (201, "")], returning=True)
    return changed, none, cursor.fetchall(), cursor.nextset(), cursor.fetchall()


def every_way_to_read(tx):
    tx.row_factory = dict_row
    returned = tx.execute(f"{INSERT} returning n, value", [1, "one"])
    tx.row_factory = tuple_row
    tx.execute(INSERT, [2, "two"])
    streamed = list(tx.cursor().stream("select n from things order by n"))
    tx.execute(INSERT, [3, "three"])
    with tx.cursor().copy("copy things to stdout") as copy:
        copied = list(copy.rows())
    with tx.cursor("named") as named:
        fetched = named.execute("select n from things order by n").fetchmany(2)
    binary = tx.execute("select 1.5::float8, 'x'", binary=True).fetchone()
    return list(returned), returned.description[1].name, streamed, copied, fetched, binary


def statements_after_a_stream(tx):
    def stream(cursor, rows):
        return list(cursor.stream("select generate_series(1, %s::int)", [rows]))

    tx.cursor().executemany(INSERT, [(n, "") for n in range(3)])
    return [
        (
            stream(cursor(), rows),
            tx.execute("select n from things order by n").fetchall(),
            stream(cursor(), rows),
            tx.execute("update things set value = 'seen' returning n").rowcount,
            stream(cursor(), rows),
        )
        for cursor in (tx.cursor, lambda: psycopg.Cursor(tx))
        for rows in (0, 2)
    ]


def cursors_on_the_server(tx):
    def fetch_between_writes(cursor, first):
        tx.execute(INSERT, [first, "before"])
        fetched = cursor.execute("select n from things order by n").fetchmany(1)
        tx.execute(INSERT, [first + 1, "between"])
        return fetched + cursor.fetchall()

    with psycopg.ServerCursor(tx, "by hand") as by_hand, tx.cursor("named") as named:
        return fetch_between_writes(by_hand, 0), fetch_between_writes(named, 10)


def other_classes_of_cursor(tx):
    tx.cursor_factory = psycopg.ClientCursor
    merged = tx.cursor().mogrify(INSERT, [1, "a;b"]), tx.execute(INSERT, [1, "a;b"]).rowcount
    tx.cursor_factory = psycopg.RawCursor
    raw = tx.execute("insert into things values ($1, $2)", [2, "raw"]).statusmessage
    tx.cursor_factory = psycopg.Cursor
    return merged, raw, psycopg.ClientCursor(tx).execute("select count(*) from things").fetchall()


def strings_of_several_statements(tx):
    cursor = tx.execute("""
        insert into things values (1, '; rollback; '); -- ; commit
        savepoint a; insert into things values (2, $x$; abort$x$); rollback to a;
        create function one() returns int language sql begin atomic select 1; end;
        /* ; rollback /* nested */ ; rollback */ select one() as "; commit", E'\\'; rollback';
    """)
    while cursor.nextset():
        pass
    return cursor.fetchall()


def refusals(tx):
    errors = []
    for params in ([1], [1, 2, 3], [1, "\0"], [1, object()], "ab", [2**40, ""], ["x", ""]):
        with pytest.raises((psycopg.Error, TypeError)) as refusal, tx.transaction():  # noqa: PT012
            counts_that_differ(tx)
            tx.execute(INSERT, params)
        errors.append((refusal.type, str(refusal.value)))
    return errors


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
@pytest.mark.parametrize(
    "work",
    [
        values_of_every_type,
        counts_that_differ,
        kept_cursors,
        savepoints_rolled_back,
        a_changed_table,
        other_placeholders,
        in_a_pipeline,
        a_type_that_changes,
        settings_that_change,
        many_at_once,
        every_way_to_read,
        statements_after_a_stream,
        cursors_on_the_server,
        other_classes_of_cursor,
        strings_of_several_statements,
        refusals,
    ],
)
def test_tx_behaves_as_a_plain_connection_does(request, database, work, pooled):
    def outcome(tx):
        return work(tx), tx.execute("select * from things order by n").fetchall()

    with closing(psycopg.connect(database, prepare_threshold=None)) as plain:
        plain.execute("select")
        expected = outcome(plain)
    url, outcomes = request.getfixturevalue("pgbouncer_url") if pooled else database, []

    def handle(message, tx):
        outcomes.append(outcome(tx))
        raise ferryq.Reject

    with closing(ferryq.App(url)) as app:
        with pytest.raises(ferryq.Reject), app.transaction() as tx:
            handle(None, tx)
        app.queue("work").transacted()(handle)
        app.queue("work").send(None)
        app.drain()
    assert outcomes == [expected] * 2


ENDINGS = ["rollback", "ABORT", "/* a */ Rollback work", "select ';'; rollback and chain", "commit"]
ENDINGS += ["close all; end"]


@pytest.mark.parametrize("cursor", [lambda tx: tx, psycopg.ClientCursor], ids=["tx", "own cursor"])
def test_a_write_in_the_same_string_as_a_rollback_commits_nothing(app, sql, cursor):
    orders = app.queue("orders", attempts=1)

    @orders.transacted()
    def misbehave(message, tx):
        with suppress(ferryq.TransactionError):
            cursor(tx).execute(f"{message.body}; insert into things values (1); end")

    orders.send_many(ENDINGS)
    assert (app.drain().dead, sql("select * from things")) == (len(ENDINGS), [])


def test_a_cursor_on_the_server_may_be_closed_after_its_transaction(app):
    with app.transaction() as tx:
        cursor = tx.cursor("named").execute("select 1")
    cursor.close()
    assert cursor.closed


def test_text_stays_text_after_another_connection_changes_its_columns_type(app, sql):
    sql("create table codes (code integer)")
    for change in ("alter table codes alter code type text", "select"):
        with app.transaction() as tx:
            for _ in range(10):
                tx.execute("insert into codes values (%s)", ["007"])
        sql(change)
    assert sql("select code, count(*) from codes group by 1 order by 1") == [("007", 10), ("7", 10)]


def test_a_batch_prepares_the_statements_that_it_repeats(app):
    orders, prepared = app.queue("orders"), set()
    insert = "insert into things values (%s)"

    @orders.transacted()
    def write(message, tx):
        tx.execute(insert, [message.body])
        if message.body in (19, 20):
            names = "select statement from pg_prepared_statements where statement ~ '^insert'"
            prepared.update((message.body, text) for (text,) in tx.execute(names))

    orders.send_many(range(20))
    app.drain()
    orders.send(20)
    app.drain()
    assert prepared == {(19, insert % "$1")}


@pytest.mark.parametrize("choose", ["set local search_path = {}", "select public.choose('{}')"])
def test_a_statement_is_not_prepared_for_another_tenants_table(app, sql, choose):
    sql("create function choose(text) returns text return set_config('search_path', $1, true)")
    for tenant, kind in (("numeric_codes", "int"), ("text_codes", "text")):
        sql(f"create schema {tenant}")
        sql(f"create table {tenant}.codes (code {kind})")
    orders = app.queue("orders")

    @orders.transacted()
    def write(message, tx):
        tx.execute(choose.format(message.body))
        tx.execute("insert into codes values (%s)", ["007"])

    orders.send_many(["numeric_codes"] * 10 + ["text_codes"])
    app.drain()
    assert sql("select code from text_codes.codes") == [("007",)]


def test_a_failure_in_a_run_of_writes_is_charged_to_its_message(app, sql):
    orders = app.queue("orders", attempts=1)

    @orders.transacted(on_abort="isolate")
    def write(message, tx):
        tx.execute("insert into things values (%s)", [message.body])

    orders.send_many([*range(30), 7, *range(30, 60)])
    app.drain()
    assert sql("select n from things order by n") == [(n,) for n in range(60)]
    [letter] = orders.dead_letters()
    assert (letter.body, "UniqueViolation" in letter.reason) == (7, True)


def test_ctrl_c_cancels_a_write_that_waits(app, database, sql):
    def interrupt_once_it_waits():
        wait_until(lambda: sql("select 1 from pg_locks where not granted"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with psycopg.connect(database) as rival, app.transaction() as tx:
        rival.execute(INSERT, [99, "held"])
        threading.Thread(target=interrupt_once_it_waits).start()
        with pytest.raises(KeyboardInterrupt), tx.transaction():  # noqa: PT012
            counts_that_differ(tx)
            tx.execute(INSERT, [99, "waiting"])
        tx.execute(INSERT, [1, "afterwards"])
    assert sql("select value from things order by n") == [("afterwards",), ("held",)]
