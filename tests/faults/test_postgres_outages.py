"""Restarts, lost connections, failover, and commits whose answer never comes."""

import time
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from starlette.testclient import TestClient

import ferryq
from ferryq import dashboard
from ferryq.integrations import prometheus
from ferryq.model.claims import Take
from ferryq.storage.postgres.database import RECONNECT_FOR
from ferryq.storage.source import Outcomes
from ferryq.storage.spool import CHUNK_DRAFTS
from tests.chaos import harness
from tests.chaos.ledger import Settings, must_fail
from tests.faults.scene import SHORT_LEASE, record
from tests.support.postgres import database_name
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

KILL_CONNECTIONS = "select pg_terminate_backend(pid) from pg_stat_activity where datname = ?"
BATCH_COMMIT = b"close ferryq_guard"
COMMIT_OF_SENDS = b"pg_notify"  # COMMIT itself may be prepared, and so travel by name.


def check_ledger(database, outages):
    result = harness.run(Settings(database, messages=1500, kills=0), outages)
    assert not result.audit.findings, result
    sent = result.audit.accepted + result.audit.in_doubt
    assert result.audit.dead <= sum(map(must_fail, range(sent)))


def test_the_ledger_survives_crashes_and_killed_connections(own_postgres):
    url = own_postgres.create_database()

    def kill_connections():
        own_postgres.execute(KILL_CONNECTIONS, [database_name(url)])

    check_ledger(url, [own_postgres.restart] * 2 + [kill_connections] * 5)


def test_the_ledger_survives_the_promotion_of_a_standby(own_postgres):
    url = own_postgres.create_database()
    with own_postgres.standby() as standby:

        def fail_over():
            own_postgres.stop("immediate")
            standby.promote()

        check_ledger(standby.failover_url(url), [fail_over])


def wait_for_the_outage(stage, message, tx):
    stage.write(tx, message.body)
    stage.note(f"attempt {message.attempt}")
    stage.wait_for("stopped")


def test_an_outage_longer_than_the_lease_uses_no_attempts(own_postgres, scene_on):
    scene = scene_on(own_postgres.create_database())
    scene.queue.send_many(range(5))
    options = {"attempts": 1, "lease": SHORT_LEASE}
    workers = [scene.worker(wait_for_the_outage, queue=options) for _ in range(2)]
    scene.wait_for("attempt 1")
    wait_until(lambda: scene.sql("select count(*) from ferryq_workers") == [(2,)])

    own_postgres.stop("immediate")
    scene.note("stopped")
    time.sleep(1.5 * SHORT_LEASE)
    own_postgres.start()
    scene.queue.send(5)  # This sender's connection died too.
    scene.wait_until_settled()

    assert scene.done == list(range(6))
    assert not scene.noted("attempt 2")
    assert [worker.stop() for worker in workers] == [0, 0]


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(postgres_url, proxy, scene_on):
    return scene_on(proxy.in_front_of(postgres_url))


@pytest.mark.parametrize("moment", [b"clock_timestamp", b"greeting"], ids=["clock", "on_connect"])
def test_a_send_goes_on_if_its_new_connection_is_lost_too(
    postgres, postgres_url, proxied, proxy, moment
):
    proxied.app.on_connect(lambda tx: tx.execute("select 'greeting'"))
    proxied.queue.send(0)
    name = database_name(postgres_url)
    postgres.execute(KILL_CONNECTIONS.replace("(pid)", "(pid, 20000)"), [name])
    proxy.cut_at(moment, delivered=False)

    proxied.queue.send(1)
    assert proxy.cuts == 1
    assert [letter.body for letter in proxied.queue.peek()] == [0, 1]


delivered_or_not = pytest.mark.parametrize("delivered", [True, False], ids=["done", "undone"])


@delivered_or_not
@pytest.mark.parametrize("moment", [BATCH_COMMIT, b"ferryq_claim("], ids=["commit", "claim"])
def test_a_worker_that_gets_no_answer_applies_each_message_once(proxied, proxy, moment, delivered):
    proxied.queue.send_many(range(10))
    proxy.cut_at(moment, delivered=delivered)
    worker = proxied.worker(record, queue={"attempts": 1})

    proxied.wait_until_settled()
    worker.stop()
    assert proxy.cuts == 1
    assert proxied.done == list(range(10))


@delivered_or_not
@pytest.mark.parametrize("many", [0, 2, CHUNK_DRAFTS + 1], ids=["send", "a few", "send_many"])
def test_a_send_that_gets_no_answer_says_so_and_is_not_repeated(proxied, proxy, many, delivered):
    queue = proxied.queue
    queue.stats()
    proxy.cut_at(COMMIT_OF_SENDS if many > CHUNK_DRAFTS else b"payment", delivered=delivered)

    with pytest.raises(ferryq.CommitUnknown, match="give messages an id"):
        queue.send_many(["payment"] * many) if many else queue.send("payment")
    assert queue.stats().ready == delivered * (many or 1)


@delivered_or_not
def test_an_id_resolves_an_unknown_send_even_once_it_is_handled(proxied, proxy, delivered):
    queue = proxied.queue
    queue.transacted()(lambda message, tx: record(proxied, message, tx))
    queue.stats()
    proxy.cut_at(b"payment", delivered=delivered)

    with pytest.raises(ferryq.CommitUnknown):
        queue.send(1, id="payment")
    proxied.app.drain()
    queue.send(1, id="payment")
    proxied.app.drain()
    assert proxied.done == [1]


@delivered_or_not
def test_a_transaction_that_gets_no_answer_says_so_and_is_whole(proxied, proxy, delivered):
    def write_and_send():
        with proxied.app.transaction() as tx:
            proxied.write(tx, 1)
            proxied.queue.send(1)

    proxy.cut_at(BATCH_COMMIT, delivered=delivered)
    with pytest.raises(ferryq.CommitUnknown):
        write_and_send()
    assert len(proxied.done) == proxied.queue.stats().ready == delivered


def test_a_plain_handler_that_loses_its_transaction_uses_no_attempt(postgres_url, scene_on):
    scene, attempts = scene_on(postgres_url), []
    queue = scene.app.queue("jobs", attempts=1)

    @queue.handler()
    def write(message):
        attempts.append(message.attempt)
        with scene.app.transaction() as tx:
            if len(attempts) == 1:
                scene.sql("select pg_terminate_backend(?, 10000)", [tx.info.backend_pid])
            scene.write(tx, message.body)

    queue.send(7)
    with scene.app.worker():
        scene.wait_until_settled()
    assert (attempts, scene.done) == ([1, 1], [7])


def test_probes_report_an_outage_without_waiting_for_its_end(own_postgres, scene_on):
    app = scene_on(own_postgres.create_database()).app
    site = dashboard.create(app, auth=dashboard.ALREADY_AUTHENTICATED)
    client = TestClient(site, base_url="http://localhost")
    server = prometheus.serve(app, 0)
    assert client.get("/healthz").status_code == 200

    own_postgres.stop("immediate")
    stopped_at = time.monotonic()
    assert [client.get(path).status_code for path in ("/healthz", "/backlog")] == [503, 503]
    with pytest.raises(HTTPError, match="503"):
        urlopen(f"http://127.0.0.1:{server.server_address[1]}/healthz", timeout=60)
    assert time.monotonic() - stopped_at < RECONNECT_FOR
    server.shutdown()
    server.server_close()


def test_a_crash_cannot_undo_a_release_and_so_strand_its_messages(own_postgres, scene_on):
    own_postgres.execute("alter system set wal_writer_delay = '10s'")
    own_postgres.restart("fast")
    scene = scene_on(own_postgres.create_database())
    scene.queue.send_many(range(3))
    with closing(scene.app.store.source(lease=60)) as source:
        source.coordinator.join({})
        rows = source.claim("jobs", [Take(0, "", 0, 3)], None, 3, 1000, durable=True)
        source.settle({"jobs": Outcomes(released=rows)})
    own_postgres.restart()
    assert (len(rows), scene.queue.stats().ready) == (3, 3)
