"""Past a limit the refusal is quick, tried under a cap on memory and on processor time."""

import functools
import itertools
import resource
from contextlib import closing

import psutil
import pytest

import ferryq
from tests.support import processes

MIB = 2**20
SPARE_MEMORY = 400 * MIB
PROCESSOR_SECONDS = 5


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def circular():
    body = []
    body.append(body)
    return body


def fill_session(queue, bodies):
    with queue.session("endless") as session:
        for body in bodies:
            session.send(body)


def subscribe(queue, filter):
    queue.app.topic("news").subscription("all", filter=filter)


REFUSED = {
    "body": (lambda q: q.send("x" * 16 * MIB), "16 MiB"),
    "raw body": (lambda q: q.send(bytes(16 * MIB + 1)), "16 MiB"),
    "body of many items": (lambda q: q.send([0] * 9 * MIB), "16 MiB"),
    "body in send_many": (lambda q: q.send_many([1, bytes(17 * MIB)]), "item 2.*16 MiB"),
    "properties": (lambda q: q.send(1, properties={"a": "x" * 2**16}), "64 KiB"),
    "nesting": (lambda q: q.send(nested(201)), "200 deep"),
    "far deeper nesting": (lambda q: q.send(nested(100_000)), "200 deep"),
    "nested properties": (lambda q: q.send(1, properties={"a": nested(201)}), "200 deep"),
    "circular body": (lambda q: q.send(circular()), "contains itself"),
    "queue name": (lambda q: q.app.queue("x" * 201), "200"),
    "huge queue name": (lambda q: q.app.queue("x" * 100 * MIB), "200"),
    "topic name": (lambda q: q.app.topic("x" * 201), "200"),
    "subscription name": (lambda q: q.app.topic("news").subscription("x" * 201), "200"),
    "session name": (lambda q: q.session("x" * 201), "200"),
    **{
        option: (lambda q, option=option: q.send(1, **{option: "x" * 201}), "200")
        for option in ("id", "kind", "tenant", "order_key")
    },
    "filter": (lambda q: subscribe(q, "a = 1 or " * MIB + "b = 2"), "4,?096"),
    "deep filter": (lambda q: subscribe(q, "(" * 2000 + "a = 1" + ")" * 2000), "64"),
    "priority": (lambda q: q.send(1, priority=101), "100"),
    "huge priority": (lambda q: q.send(1, priority=10**4000), "100"),
    "huge range of priorities": (
        lambda q: q.app.pool("all", queues=[q], priorities=range(10**9)),
        "100",
    ),
    "batch": (lambda q: q.transacted(batch=10_001), "10,000"),
    "session of many": (lambda q: fill_session(q, itertools.count()), "100,000"),
    "session of much": (lambda q: fill_session(q, itertools.repeat(bytes(MIB))), "64 MiB"),
}


def cap_resources():
    memory = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))


def attempt_under_cap(path, limit):
    queue = ferryq.App(path).queue("jobs")
    cap_resources()
    try:
        REFUSED[limit][0](queue)
    except ferryq.FerryqError:
        assert queue.stats().ready == 0
        raise


@pytest.mark.parametrize("limit", REFUSED)
def test_a_limit_is_refused_quickly_in_one_line(sqlite_path, limit):
    with pytest.raises(ferryq.FerryqError, match=REFUSED[limit][1]) as refusal:
        processes.call(attempt_under_cap, sqlite_path, limit)
    assert len(str(refusal.value)) < 300
    assert "\n" not in str(refusal.value)


def test_what_is_just_within_the_limits_arrives(app):
    name, seen = "é" * 200, []
    queue = app.queue(name)
    queue.transacted(batch=10_000)(lambda message, tx: seen.append(message.body))
    bodies = [bytes(16 * MIB), nested(200)]
    for body in bodies:
        queue.send(body, kind=name, tenant=name, properties={"a": "x" * 65_000})
    app.drain()
    assert seen == bodies


def growth_while_draining(database):
    with closing(ferryq.App(database)) as app:
        process, sizes = psutil.Process(), []
        before = process.memory_info().rss
        app.queue("jobs").transacted()(lambda message, tx: sizes.append(process.memory_info().rss))
        app.drain()
        return len(sizes), max(sizes) - before


def test_a_worker_holds_a_bounded_amount_of_a_heavy_backlog(app, database):
    app.queue("jobs").send_many(itertools.repeat(bytes(4 * MIB), 45))
    handled, growth = processes.call(growth_while_draining, database)
    assert handled == 45
    assert growth < 160 * MIB  # 64 MiB of bodies, and the driver's copies of one claim
