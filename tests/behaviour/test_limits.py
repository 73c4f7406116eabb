"""Limits across all workers, for a queue and for each of its tenants."""

import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from ferryq.storage import limits
from tests.support.probe import Probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.needs("max_running", "tenant")

FORMS = ["handler", "handler_many", "transacted", "transacted_many"]


class Gauge:
    """A handler of any form that notes how many calls run at once, in all and for each tenant."""

    def __init__(self, seconds):
        self.peaks, self.bodies = Counter(), []
        self._now, self._lock, self._seconds = Counter(), threading.Lock(), seconds

    def __call__(self, given, tx=None):
        messages = given if isinstance(given, list) else [given]
        counted = Counter({"all", *(message.tenant for message in messages)})
        with self._lock:
            self._now += counted
            self.peaks |= self._now
        time.sleep(self._seconds)
        with self._lock:
            self._now -= counted
            self.bodies += [message.body for message in messages]


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def reached(app):
    with app.store.access.reading() as connection:
        found = limits.reached(connection, "orders", limits.declared(connection)["orders"])
    return [(each.setting, each.tenant) for each in found]


@pytest.mark.parametrize("form", FORMS)
def test_the_limits_hold_across_workers(orders, another_app, form):
    gauge = Gauge(0.001)
    options = {"handler": {}, "handler_many": {"batch": 3}}.get(
        form, {"batch": 3, "concurrent": True}
    )
    with ExitStack() as workers:
        for app in (another_app(), another_app(), another_app()):
            queue = app.queue("orders", max_running=3, max_running_per_tenant=2, lease="10m")
            getattr(queue, form)(**options)(gauge)
            workers.enter_context(app.worker())
        for first, tenant in [(0, "north"), (50, "south"), (100, "east")]:
            orders.send_many(range(first, first + 50), tenant=tenant)
        wait_until(lambda: len(gauge.bodies) == 150)
    assert sorted(gauge.bodies) == list(range(150))
    assert gauge.peaks.pop("all") <= 3
    assert max(gauge.peaks.values()) <= 2


def test_the_most_urgent_message_gets_the_next_place(app, seen):
    orders, turns = app.queue("orders", max_running=2), threading.Semaphore(0)
    orders.handler()(lambda message: (seen.append(message.body), turns.acquire(timeout=60)))
    orders.send_many(range(5))
    probe = Probe(app)
    with app.worker():
        wait_until(lambda: len(seen) == 2)
        orders.send("urgent", priority="high", tenant="north")
        probe.wait_for_the_worker()
        assert (len(seen), reached(app)) == (2, [("max_running", None)])
        turns.release()
        wait_until(lambda: len(seen) == 3)
        turns.release(10)
    assert seen[2] == "urgent"


def test_a_tenant_at_its_limit_holds_no_slot_and_delays_no_other(app, gate, seen):
    orders = app.queue("orders", max_running_per_tenant=2)

    @orders.handler()
    def handle(message):
        seen.append(message.tenant)
        if message.tenant == "big":
            gate.wait(60)

    orders.send_many(range(200), tenant="big", priority="high")
    with app.worker(concurrency=3):
        wait_until(lambda: len(seen) == 2)
        orders.send_many(range(20), tenant="small", priority="low")
        orders.send_many(range(20))
        wait_until(lambda: len(seen) == 42 and orders.stats().running == 2)
        assert Counter(seen) == {"big": 2, "small": 20, None: 20}
        assert reached(app) == [("max_running_per_tenant", "big")]
        gate.set()
        wait_until(lambda: len(seen) == 240)


def test_tenants_take_turns_at_the_only_place(app, seen):
    orders = app.queue("orders", max_running=1)
    orders.handler()(lambda message: seen.append(message.tenant))
    for tenant in "ab":
        orders.send_many(range(3), tenant=tenant)
    app.drain()
    assert "".join(seen) == "ababab"


@pytest.mark.parametrize("form", ["transacted", "transacted_many", "handler_many"])
def test_a_batch_or_a_list_takes_one_place(app, seen, form):
    orders = app.queue("orders", max_running=1, max_running_per_tenant=1)
    getattr(orders, form)(batch=50)(lambda given, tx=None: seen.append(given))
    orders.send_many(range(100), tenant="north")
    report = app.drain()
    assert report.handled == 100
    assert (len(seen) if form.endswith("many") else report.commits) == 2


def test_a_list_fills_while_it_lingers_in_the_only_place(app, seen):
    orders = app.queue("orders", max_running=1)
    orders.handler_many(batch=2, linger="1h")(lambda messages: seen.append(len(messages)))
    with app.worker():
        orders.send(0)
        wait_until(lambda: orders.stats().running == 1)
        orders.send(1)
        wait_until(lambda: seen == [2])


def test_a_killed_workers_place_is_kept_until_its_lease_lapses(app, spawn, note, seen, advance):
    orders = app.queue("orders", max_running=1, lease="10m")
    orders.send_many(range(3))
    doomed = spawn("""
        import time
        app.queue("orders", max_running=1, lease="10m")
        orders.handler()(lambda message: (print("started"), time.sleep(600)))
        app.drain()
    """)
    assert doomed.stdout.readline() == "started\n"
    doomed.kill()
    doomed.wait()
    orders.handler()(note)
    probe = Probe(app)
    with app.worker():
        probe.wait_for_the_worker()
        assert seen == []
        advance(3600)
        wait_until(lambda: sorted(seen) == [0, 1, 2])


def test_a_handler_that_has_timed_out_keeps_its_place_until_it_returns(app, gate, seen):
    orders = app.queue("orders", max_running=1, attempts=1)
    orders.handler(timeout=0.01)(lambda message: (seen.append(message.body), gate.wait(60)))
    orders.send_many(range(2))
    probe = Probe(app)
    with app.worker(concurrency=1):
        wait_until(lambda: seen)
        probe.wait_for_the_worker()  # It gets the only slot once the handler has been given up.
        probe.wait_for_the_worker()
        assert seen == [0]
        gate.set()
        wait_until(lambda: seen == [0, 1])


def test_each_tenant_has_its_own_rate_across_workers(app, another_app, form, seen, advance):
    apps = [app, another_app()]
    for each in apps:
        orders = each.queue("orders", rate_per_tenant="1/h", lease="1d")
        getattr(orders, form)()(lambda message, tx=None: seen.append(message.body))
    for tenant in ("north", "south", None):
        orders.send_many([tenant] * 3, tenant=tenant)
    probe = Probe(app)
    with app.worker():
        with apps[1].worker():
            wait_until(lambda: len(seen) >= 5)
            orders.send("urgent", tenant="north", priority="high")
            probe.wait_for_the_worker()
        assert Counter(seen) == {"north": 1, "south": 1, None: 3}
        assert reached(app) == [("rate_per_tenant", "north"), ("rate_per_tenant", "south")]
        advance(3601)
        wait_until(lambda: len(seen) == 7)
    assert sorted(seen[5:]) == ["south", "urgent"]


def test_a_message_that_is_handed_back_unhandled_keeps_its_permit(app, another_app, note, seen):
    orders = app.queue("orders", rate_per_tenant="1/h")
    orders.handler_many(linger="1h")(note)
    orders.send(1, tenant="north")
    with app.worker():
        wait_until(lambda: orders.stats().running == 1)
    other = another_app()
    other.queue("orders", rate_per_tenant="1/h").handler()(note)
    with other.worker():
        wait_until(lambda: seen == [1])


def test_a_drain_waits_for_a_tenants_permits(app, note):
    orders = app.queue("orders", rate_per_tenant="100/s")
    orders.handler()(note)
    orders.send_many(range(15), tenant="north")
    assert app.drain().handled == 15


@pytest.mark.parametrize("limit", ["max_running", "max_running_per_tenant"])
def test_an_urgent_message_that_nobody_can_run_does_not_keep_the_place(app, note, seen, limit):
    orders = app.queue("orders", **{limit: 1})
    orders.handler("known")(note)
    orders.send(0, kind="unknown", priority="high", tenant="north")
    orders.send_many([1, 2], kind="known", tenant="north")
    app.drain()
    assert seen == [1, 2]
