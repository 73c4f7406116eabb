"""On PostgreSQL a send of any kind is one round trip, and in a batch it is none."""

import asyncio
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from uuid import uuid4

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

import ferryq
from ferryq.brokers import outbox
from ferryq.storage import spool
from ferryq.storage.postgres import sending_connection, writer
from ferryq.storage.postgres.clock import Clock
from tests.support.servers import LOOPBACK


def session(to, tx, first=None):
    with to.session("cart", tx=tx) as cart:
        cart.send("tea", id=first or uuid4().hex)
        cart.send("cake")


def with_ids(*ids):
    return [ferryq.Outgoing(1, id=id) for id in ids]


# For each kind: how many messages it adds, and how it is sent.
SENDS = {
    "plain": (1, lambda to, tx: to.send(1, tx=tx)),
    "id": (1, lambda to, tx: to.send(1, tx=tx, id=uuid4().hex)),
    "repeat": (0, lambda to, tx: to.send(1, tx=tx, id="seen")),
    "order key": (1, lambda to, tx: to.send(1, tx=tx, order_key="key")),
    "delay": (1, lambda to, tx: to.send(1, tx=tx, delay=600)),
    "at": (1, lambda to, tx: to.send(1, tx=tx, at=datetime(2900, 1, 1, tzinfo=UTC))),
    "debounce": (1, lambda to, tx: to.send(1, tx=tx, debounce=uuid4().hex)),
    "replacement": (0, lambda to, tx: to.send(1, tx=tx, debounce="plain", delay=600)),
    "replaced job": (0, lambda to, tx: to.request(1, tx=tx, debounce="job", delay=600)),
    "replaced member": (
        0,
        lambda to, tx: to.send(1, tx=tx, debounce="member", group="edits", delay=600),
    ),
    "member": (1, lambda to, tx: to.send(1, tx=tx, group="photos")),
    "follower": (1, lambda to, tx: to.send(1, tx=tx, after="photos")),
    "session": (2, session),
    "session with a repeat": (1, lambda to, tx: session(to, tx, "seen")),
    "request": (1, lambda to, tx: to.request(1, tx=tx)),
    "request with an id": (1, lambda to, tx: to.request(1, tx=tx, id=uuid4().hex)),
    "send_many": (101, lambda to, tx: to.send_many(range(101), tx=tx)),
}


@pytest.fixture
def app(url, proxy):
    with closing(ferryq.App(proxy.in_front_of(url))) as app:
        yield app


@pytest.fixture
def destinations(app):
    """A queue and a topic, each with the queue where its messages arrive."""
    mail, events = app.queue("mail"), app.topic("events")
    pairs = [(mail, mail), (events, events.subscription("audit"))]
    for to, _ in pairs:
        to.send(0, id="seen")
        for kind in ("replacement", "replaced job", "replaced member"):
            SENDS[kind][1](to, None)
    return pairs


def trips(proxy, send):
    before = proxy.round_trips
    send()
    return proxy.round_trips - before


def waiting(url, queue):
    count = "select coalesce(sum(coalesce(parts, 1)), 0) from ferryq_messages where queue = %s"
    with psycopg.connect(url) as connection:
        return connection.execute(count, [queue.name]).fetchone()[0]


def check_each_is_one_trip(url, proxy, destinations, tx, commit=lambda: None):
    for to, queue in destinations:
        before = waiting(url, queue)
        found = {kind: trips(proxy, partial(send, to, tx)) for kind, (_, send) in SENDS.items()}
        assert found == dict.fromkeys(SENDS, 1)
        commit()
        assert waiting(url, queue) - before == sum(added for added, _ in SENDS.values())


def as_after_long_pauses(app):
    """Give an app a clock whose last look at the server's is always too old."""
    database = app.store.database
    with database.connection() as connection:
        database.clock = Clock(holds=0)
        database.clock.read(connection)
    return database.clock


@pytest.mark.parametrize("pauses", [False, True])
def test_a_send_alone_is_one_round_trip(app, url, proxy, destinations, pauses):
    if pauses:
        as_after_long_pauses(app)
    check_each_is_one_trip(url, proxy, destinations, None)


def test_a_send_on_the_callers_connection_is_one_round_trip(app, url, proxy, destinations):
    as_after_long_pauses(app)
    far = proxy.in_front_of(url)
    engine = create_engine(far.replace("postgresql", "postgresql+psycopg", 1))
    with (
        psycopg.connect(far, prepare_threshold=None) as on_psycopg,
        closing(psycopg2.connect(far)) as on_psycopg2,
        Session(engine) as on_sqlalchemy,
    ):
        for tx in (on_psycopg, on_psycopg2, on_sqlalchemy):

            def begin_anew(tx=tx):
                tx.commit()
                destinations[0][0].send("which begins, and checks the connection", tx=tx, id="seen")

            begin_anew()
            check_each_is_one_trip(url, proxy, destinations, tx, begin_anew)
            tx.commit()
    engine.dispose()


@pytest.mark.parametrize("url", ["postgres_url"], indirect=True)
def test_a_send_on_asyncpg_is_one_round_trip(url, proxy, destinations):
    events = destinations[1][0]

    async def send_each_kind():
        tx, found = await asyncpg.connect(proxy.in_front_of(url)), []
        for send in (
            lambda: events.asend("which prepares the statement", tx=tx),
            lambda: events.asend(1, tx=tx, id="seen"),
            lambda: events.arequest(1, tx=tx, debounce="job"),
            lambda: events.asend_many(range(101), tx=tx, group="photos"),
        ):
            proxy.round_trips = 0
            await send()
            found.append(proxy.round_trips)
        await tx.close()
        return found[1:]

    assert asyncio.run(send_each_kind()) == [1, 1, 1]


def test_a_new_connection_of_the_callers_costs_one_more_round_trip(url, proxy, destinations):
    for _ in range(2):
        with psycopg.connect(proxy.in_front_of(url), autocommit=True) as tx:
            count = trips(proxy, partial(destinations[0][0].send, 1, tx=tx))
    assert count == 2


def test_a_send_in_a_transaction_is_one_round_trip(app, proxy, destinations):
    with app.transaction() as tx:
        tx.execute("select")
        for to, _ in destinations:
            found = {kind: trips(proxy, partial(it, to, None)) for kind, (_, it) in SENDS.items()}
            assert found == dict.fromkeys(SENDS, 1)


def test_a_send_in_a_batch_is_not_waited_for(app, url, proxy, destinations):
    orders, fewest = app.queue("orders", attempts=1), {}

    @orders.transacted()
    def send_each_kind(message, tx):
        for to, _ in destinations:
            for kind, (_, send) in SENDS.items():
                # A batch does wait now and then, to keep the server from falling behind.
                count = trips(proxy, partial(send, to, None))
                fewest[to, kind] = min(fewest.get((to, kind), 1), count)

    orders.send_many(range(20))
    proxy.latency = 0.002
    assert app.drain().handled == 20
    assert set(fewest.values()) == {0}
    added = 20 * sum(count for count, _ in SENDS.values())
    assert [waiting(url, queue) for _, queue in destinations] == [4 + added] * 2
    assert app.group("edits").counts().cancelled == 40


def test_a_task_is_enqueued_in_one_round_trip(app, proxy):
    reindex = app.queue("search").task("reindex")(lambda revision: revision)
    latest = reindex.using(debounce="document", delay=600, priority=7)
    first = latest.enqueue(0)
    sends = (
        lambda: reindex.enqueue(1),
        lambda: asyncio.run(reindex.aenqueue(2)),
        lambda: reindex.enqueue_many((n,) for n in range(300)),
        lambda: latest.enqueue(3),
        lambda: latest.enqueue_many((n,) for n in range(300)),
    )
    assert [trips(proxy, send) for send in sends] == [1] * len(sends)
    status = first.status()
    assert (status.state, status.kind, status.priority) == ("cancelled", "reindex", 7)


@pytest.mark.parametrize("unmatched", ["dead_letter", "drop"])
def test_a_request_that_matches_nothing_is_refused_in_one_round_trip(app, proxy, unmatched):
    events = app.topic("events", unmatched=unmatched)
    events.send("which stores the declarations")
    proxy.round_trips = 0
    job = events.request(1)
    assert proxy.round_trips == 1
    with pytest.raises(ferryq.FerryqError, match="no subscription matched"):
        job.result(30)


def test_a_send_many_takes_one_round_trip_for_each_chunk(app, url, proxy):
    mail = app.queue("mail")
    mail.send("which connects")
    assert trips(proxy, lambda: mail.send_many(range(spool.CHUNK_DRAFTS))) == 1
    proxy.latency = 0.2  # so that a chunk and the commit behind it are answered together
    assert trips(proxy, lambda: mail.send_many(range(3 * spool.CHUNK_DRAFTS))) <= 3
    assert waiting(url, mail) == 1 + 4 * spool.CHUNK_DRAFTS


def test_a_chunk_that_fails_unawaited_fails_its_send_many(app, url):
    mail = app.queue("mail")
    mail.send("kept")
    with psycopg.connect(url) as connection:
        connection.execute("alter table ferryq_messages add check (kind <> 'barred')")
    for kinds in (["a", "barred", "b"], ["a", "b", "barred"]):
        with pytest.raises(ferryq.StorageError, match="violates check constraint"):
            mail.send_many(
                ferryq.Outgoing(1, kind=kind) for kind in kinds for _ in range(spool.CHUNK_DRAFTS)
            )
    assert waiting(url, mail) == 1


def test_what_a_topic_multiplies_is_divided_among_statements(app, proxy):
    events = app.topic("events")
    lines = 1000
    subscriptions = [events.subscription(f"s{n}") for n in range(writer.MOST_MESSAGES // lines + 1)]
    subscriptions[-1].send(0, id="seen")
    proxy.round_trips = 0
    with events.session("cart") as cart:
        for line in range(lines):
            cart.send(line, id=None if line else "seen")
    assert proxy.round_trips > 2
    assert [subscriptions[n].stats().ready for n in (0, -2, -1)] == [lines] * 3


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_send_finds_out_that_the_servers_clock_has_moved(app, hours):
    mail = app.queue("mail")
    mail.send("which reads the clock")
    clock = as_after_long_pauses(app)
    wrong, asked_at = clock.now() + 3600 * hours, time.monotonic()
    for _ in range(2):  # as two threads would
        clock.follow(wrong, asked_at)
    assert clock.now() == pytest.approx(time.time() + 3600 * hours, abs=60)
    assert mail.find(mail.send(1)).sent_at.timestamp() == pytest.approx(time.time(), abs=60)


def test_a_send_to_the_outbox_is_one_round_trip(url, proxy):
    with socket.socket() as deaf, psycopg.connect(proxy.in_front_of(url)) as tx:
        deaf.bind((LOOPBACK, 0))
        broker = f"amqp://{LOOPBACK}:{deaf.getsockname()[1]}"
        with closing(ferryq.App(proxy.in_front_of(url), broker=broker)) as app:
            mail = app.queue("mail")
            mail.send("which connects", delay=600)
            assert trips(proxy, lambda: mail.send("which stays", delay=600)) == 1
            mail.send(0, id="seen", tx=tx)
            partly_delayed = [ferryq.Outgoing(1), ferryq.Outgoing(2, delay=600)]
            sends = (
                lambda: session(mail, tx),
                lambda: session(mail, tx, "seen"),
                lambda: mail.send_many(with_ids("a", "seen", "a"), tx=tx),
                lambda: mail.send_many(partly_delayed, tx=tx),
            )
            assert [trips(proxy, send) for send in sends] == [1] * len(sends)
            tx.commit()
            with app.store.database.transaction() as connection:
                entries, _ = outbox.lease(connection)
    assert [it.unpacked()[0].envelope.parts for it in entries] == [None, 2, 1, None, None]
    assert waiting(url, mail) == 3


def test_listeners_repeat_a_bursts_notification_for_a_send_that_commits_late(postgres_url):
    with closing(ferryq.App(postgres_url)) as app, closing(app.store.database.listen()) as listener:
        mail, heard = app.queue("mail"), []
        for number in range(50):
            mail.send(number)
        sent_at = time.monotonic()
        while not heard or heard[-1] < sent_at + 0.2:
            assert time.monotonic() < sent_at + 5
            select.select(listener.filenos(), [], [], min(1, max(0, listener.poll_interval())))
            heard += [time.monotonic() for _ in listener.receive()]


def test_a_lone_sender_keeps_to_one_connection_and_one_plan(postgres_url):
    with closing(ferryq.App(postgres_url)) as app:
        mail = app.queue("mail", dedupe_window=60)
        for number in range(100):
            mail.send(number)
        with app.store.database.connection() as connection:
            plans = "select max(generic_plans) from pg_prepared_statements"
            assert connection.execute(plans, {}).rows[0][0] > 80


def test_the_connection_that_a_send_keeps_is_there_for_others(postgres_url):
    with closing(ferryq.App(postgres_url, max_connections=1)) as app:
        mail = app.queue("mail")

        def use(number):
            return mail.send(number) if number % 2 else mail.stats()

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(use, range(200)))
        assert mail.stats().ready == 100


def test_a_prepared_send_waits_for_a_lock_and_reports_a_failed_commit(postgres_url):
    with closing(ferryq.App(postgres_url)) as app, psycopg.connect(postgres_url) as other:
        mail = app.queue("mail")
        mail.send("first")
        other.execute("alter table ferryq_messages add unique (body) deferrable initially deferred")
        with ThreadPoolExecutor(1) as thread:
            second = thread.submit(mail.send, "second")
            assert not wait([second], timeout=10 * sending_connection.QUICK_ANSWER).done
            other.commit()
        assert mail.find(second.result()).body == "second"
        with pytest.raises(ferryq.StorageError, match="duplicate key"):
            mail.send("first")
        assert mail.stats().ready == 2


def test_a_few_ids_are_counted_in_one_round_trip(proxy, destinations):
    for to, _ in destinations:
        proxy.round_trips = 0
        sent = to.send_many(with_ids("a", "seen", "b", "a"))
        assert (sent, proxy.round_trips) == ((2, 2), 1)


def test_sends_awaited_together_share_their_round_trips(proxy, destinations):
    mail = destinations[0][0]

    async def send_all():
        return await asyncio.gather(*(mail.asend(n, order_key=str(n)) for n in range(200)))

    proxy.round_trips, proxy.latency = 0, 0.01
    ids = asyncio.run(send_all())
    assert proxy.round_trips < 50
    assert [mail.find(ids[n]).body for n in (0, 99, 199)] == [0, 99, 199]


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_subscription_that_another_process_adds_gets_the_next_send(
    app, url, destinations, in_batch
):
    events, orders = destinations[1][0], app.queue("orders", attempts=1)

    def subscribe_and_send(*_):
        with closing(ferryq.App(url)) as other:
            other.topic("events").subscription("billing").stats()
        events.send(1, id="first")

    if in_batch:
        orders.transacted()(lambda message, tx: subscribe_and_send())
        orders.send(1)
        app.drain()
    else:
        subscribe_and_send()
    assert events.subscription("billing").stats().ready == 1
