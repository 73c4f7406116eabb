"""Contention, poolers, modest rights, unusual settings and old snapshots."""

import random
from collections import Counter
from contextlib import ExitStack, closing

import psycopg
import pytest

import ferryq
from ferryq import Outgoing
from tests.chaos import harness
from tests.chaos.ledger import Settings
from tests.faults.scene import record
from tests.faults.test_leases import freeze_once
from tests.support.databases import execute
from tests.support.postgres import database_name
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def transfer(stage, message, tx):
    source, target = message.body
    tx.execute("update accounts set balance = balance - 1 where id = %s", [source])
    tx.execute("update accounts set balance = balance + 1 where id = %s", [target])


@pytest.mark.parametrize("isolation", [None, "serializable"])
def test_conflicts_among_hot_accounts_charge_no_message(postgres_scene, isolation):
    scene, draw = postgres_scene, random.Random(1)
    scene.sql("create table accounts as select generate_series(0, 99) id, 0 balance")
    scene.queue.stats()
    for _ in range(4):
        scene.worker(transfer, queue={"attempts": 1}, concurrent=True, isolation=isolation)
    wait_until(lambda: scene.sql("select count(*) from ferryq_workers") == [(4,)])

    transfers = [draw.sample(range(100), 2) for _ in range(600)]
    scene.queue.send_many(transfers)
    scene.wait_until_settled(90)

    expected = Counter(target for _, target in transfers)
    expected.subtract(source for source, _ in transfers)
    assert Counter(dict(scene.sql("select id, balance from accounts"))) == expected
    assert scene.queue.stats().dead == 0


def check_ledger(url):
    result = harness.run(Settings(url, messages=600, kills=3))
    assert not result.audit.findings, result


def check_frozen_transaction_is_ended(scene):
    scene.sql("insert into done values (0)")
    scene.queue.send("increment")
    frozen = scene.worker(freeze_once)
    wait_until(lambda: frozen.frozen)
    scene.worker(freeze_once)
    scene.wait_until_settled()
    assert scene.done == [1]


def test_the_ledger_holds_behind_pgbouncer(pgbouncer_url):
    check_ledger(pgbouncer_url)


def test_a_frozen_transaction_is_ended_behind_pgbouncer(pgbouncer_url, scene_on):
    check_frozen_transaction_is_ended(scene_on(pgbouncer_url))


def test_the_server_ends_a_frozen_transaction_when_no_other_worker_does(postgres_scene):
    postgres_scene.sql("insert into done values (0)")
    postgres_scene.queue.send("increment")
    frozen = postgres_scene.worker(freeze_once, timeout=1)
    wait_until(lambda: frozen.frozen)
    locks = "select 1 from pg_locks where relation = 'done'::regclass"
    wait_until(lambda: postgres_scene.sql(locks))
    wait_until(lambda: not postgres_scene.sql(locks))


@pytest.fixture
def modest_url(postgres, postgres_url):
    """As a role that has one schema of its own, and no other rights."""
    role = f"user_of_{database_name(postgres_url)}"
    postgres.execute(f"create role {role} login")
    with psycopg.connect(postgres_url) as connection:
        connection.execute(f"create schema {role} authorization {role}")
    return postgres_url.replace("postgres@", f"{role}@")


def test_a_role_without_superuser_rights_is_enough(modest_url, scene_on):
    check_frozen_transaction_is_ended(scene_on(modest_url))


ODD_DEFAULTS = {
    "default_transaction_isolation": "serializable",
    "synchronous_commit": "off",
    "standard_conforming_strings": "off",
    "bytea_output": "escape",
    "extra_float_digits": "-5",
    "client_encoding": "LATIN1",
    "DateStyle": "German",
    "TimeZone": "Pacific/Chatham",
    "idle_session_timeout": "2s",
    "statement_timeout": "20s",
    "lock_timeout": "500ms",
    "search_path": "Odd %s schema",
}


def test_the_ledger_holds_under_unusual_server_defaults(postgres, postgres_url):
    with psycopg.connect(postgres_url) as connection:
        connection.execute('create schema "Odd %s schema"')
        for name, value in ODD_DEFAULTS.items():
            connection.execute(f"alter database {connection.info.dbname} set {name} = '{value}'")
    check_ledger(postgres_url)


def test_accepted_sends_survive_a_crash_though_the_server_would_not_sync(own_postgres, scene_on):
    own_postgres.execute("alter role postgres set synchronous_commit = off")
    scene = scene_on(own_postgres.create_database())
    scene.queue.send(1)
    scene.queue.send_many([2, 3])
    scene.queue.send(4)
    own_postgres.restart()
    assert scene.queue.stats().ready == 4


def test_a_late_commit_is_not_skipped_under_an_old_snapshot(postgres_scene):
    scene = postgres_scene
    scene.queue.transacted()(lambda message, tx: record(scene, message, tx))
    scene.queue.stats()
    with (
        closing(psycopg.connect(scene.database)) as old,
        closing(psycopg.connect(scene.database)) as late,
    ):
        old.execute("set transaction isolation level repeatable read; select from done")
        scene.queue.send(0, tx=late)
        scene.queue.send_many(range(1, 5000))
        with scene.app.worker():
            wait_until(lambda: scene.sql("select 1 from done limit 1"))
            scene.wait_until_settled()
            late.commit()
            scene.wait_until_settled()
    assert scene.done == list(range(5000))


SIZE = """
    select sum(pg_total_relation_size(oid))::bigint from pg_class
    where relname like 'ferryq%' and relkind = 'r'
"""


def test_under_steady_traffic_the_tables_stop_growing(postgres_scene):
    scene = postgres_scene
    queue = scene.app.queue("jobs", dedupe_window=0.01)
    queue.handler()(lambda message: None)

    def size_after(rounds):
        for round in rounds:
            queue.send_many(Outgoing("x" * 200, id=f"{round} {n}") for n in range(500))
            scene.app.drain()
            scene.sql("vacuum")  # In place of waiting a minute for autovacuum.
        return scene.sql(SIZE)[0][0]

    warmed_up = size_after(range(10, 16))
    assert size_after(range(16, 28)) < 1.5 * warmed_up


def test_a_connection_that_has_turned_read_only_is_replaced(postgres_scene):
    scene = postgres_scene

    @scene.queue.transacted(batch=1)
    def handle(message, tx):
        scene.write(tx, message.body)
        tx.execute("set default_transaction_read_only = on")

    scene.queue.send_many(range(4))
    assert scene.app.drain().failed == 0
    assert scene.done == [0, 1, 2, 3]


def test_writing_in_a_transaction_made_read_only_is_no_outage(postgres_scene):
    def write():
        with postgres_scene.app.transaction() as tx:
            tx.execute("set transaction read only")
            postgres_scene.write(tx, 1)

    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        write()


def test_a_send_in_a_read_only_transaction_names_the_cause(postgres_url, scene_on):
    queue = scene_on(postgres_url).queue
    with psycopg.connect(postgres_url) as tx:
        tx.read_only = True
        with pytest.raises(ferryq.Unavailable, match="check that the transaction is not read-only"):
            queue.send(1, tx=tx)


def test_a_renamed_schema_goes_on_working(postgres_url):
    def queue_in(schema):
        app = stack.enter_context(
            closing(ferryq.App(f"{postgres_url}?options=-csearch_path%3D{schema}"))
        )
        return app, app.queue("jobs")

    with ExitStack() as stack:
        execute(postgres_url, "create schema before")
        queue_in("before")[1].send(1)
        execute(postgres_url, "alter schema before rename to after")
        app, jobs = queue_in("after")
        jobs.transacted()(lambda message, tx: None)
        jobs.send(2)
        assert app.drain().handled == 2


@pytest.fixture(params=["LATIN1", "EUC_JP"])
def narrow_app(request, postgres, postgres_url):
    name = f"{database_name(postgres_url)}_narrow"
    postgres.execute(f"create database {name} encoding '{request.param}' template template0")
    with closing(ferryq.App(postgres.url(name))) as app:
        yield app
    postgres.drop_database(postgres.url(name))


def test_any_error_text_is_stored_in_any_encoding(narrow_app):
    jobs = narrow_app.queue("jobs", attempts=1)

    @jobs.handler()
    def fail(message):
        raise ValueError(message.body)

    jobs.send("over 5 \N{EURO SIGN}")
    assert narrow_app.drain().dead == 1
    [letter] = jobs.dead_letters()
    assert (letter.body, "over 5 \\u20ac" in letter.reason) == ("over 5 \N{EURO SIGN}", True)


def test_an_id_that_the_encoding_cannot_hold_is_no_outage(narrow_app):
    with pytest.raises(ferryq.StorageError, match="names and ids that this encoding") as refusal:
        narrow_app.queue("jobs").send("tea", id="\N{EURO SIGN}")
    assert not isinstance(refusal.value, ferryq.Unavailable)


def test_tables_that_vanish_under_a_running_process_are_no_outage(postgres_scene):
    postgres_scene.queue.send(1)
    postgres_scene.sql("drop table ferryq_messages cascade")
    with pytest.raises(ferryq.StorageError, match="has lost Ferryq's tables") as refusal:
        postgres_scene.queue.send(2)
    assert not isinstance(refusal.value, ferryq.Unavailable)


def test_a_server_that_is_too_old_is_refused(postgres, postgres_url):
    [(version,)] = postgres.execute("show server_version")
    with Proxy(postgres.port) as proxy, closing(ferryq.App(proxy.in_front_of(postgres_url))) as app:
        proxy.rewrites[f"server_version\0{version[:2]}".encode()] = b"server_version\00013"
        with pytest.raises(ferryq.StorageError, match="version 13; upgrade it to 14"):
            app.queue("jobs").send("tea")


def test_an_explicit_listen_url_is_trusted_though_it_leads_to_a_pooler(postgres_url, pgbouncer_url):
    with closing(ferryq.App(postgres_url, listen_url=pgbouncer_url)) as app:
        app.queue("jobs").handler()(lambda message: None)
        with app.worker():
            wait_until(lambda: execute(pgbouncer_url, "select pg_listening_channels()"))
