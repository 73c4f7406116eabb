"""When and how fast work runs: rates, pauses, hours, targets and scaling."""

import threading
import time
from contextlib import ExitStack
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from ferryq.storage import history
from tests.support.probe import Probe
from tests.support.waiting import wait_until


def test_a_rate_holds_across_workers(orders, another_app, form, seen):
    with ExitStack() as workers:
        for app in (another_app(), another_app()):
            getattr(app.queue("orders", rate="100/s"), form)()(
                lambda message, tx=None: seen.append(time.monotonic())
            )
            workers.enter_context(app.worker())
        started = time.monotonic()
        orders.send_many(range(60))
        wait_until(lambda: len(seen) == 60)
    burst = 7
    assert all(n <= burst + 100 * (at - started) for n, at in enumerate(sorted(seen), 1))


def test_the_next_permit_goes_to_the_most_urgent_and_other_queues_go_on(app, note, seen, advance):
    limited, free = app.queue("limited", rate="1/m", lease=600), app.queue("free", lease=600)
    limited.transacted()(note)
    free.transacted()(note)
    app.pool("shared", queues=[limited, free], concurrency=1)
    limited.send_many(["first", "second"])
    with app.worker():
        wait_until(lambda: seen)
        limited.send("urgent", priority="high")
        free.send("free")
        wait_until(lambda: len(seen) == 2)
        advance(61)
        wait_until(lambda: len(seen) == 3)
    assert seen == ["first", "free", "urgent"]


def test_drain_waits_for_permits(app, note):
    orders = app.queue("orders", rate="100/s")
    orders.transacted()(note)
    orders.send_many(range(15))
    assert app.drain().handled == 15


def test_a_pause_is_stored_and_stops_only_its_queue(app, orders, another_app, note, seen):
    for queue in (orders, app.queue("mail")):
        queue.handler()(note)
        queue.send(queue.name)
    another_app().queue("orders").pause()
    app.drain()
    assert seen == ["mail"]
    another_app().queue("orders").resume()
    app.drain()
    assert seen == ["mail", "orders"]


@pytest.mark.parametrize(
    ("paused", "handled"), [("low", [10, 0]), (-10, [10, 0, -1]), (10, [0, -1, -10])]
)
def test_one_band_or_level_can_be_paused(app, orders, note, seen, paused, handled):
    orders.transacted()(note)
    for priority in (10, 0, -1, -10):
        orders.send(priority, priority=priority)
    orders.pause(paused)
    app.drain()
    assert seen == handled
    orders.resume(paused)
    assert app.drain().handled == 4 - len(handled)


def test_a_running_worker_follows_pause_and_resume(app, orders, another_app, form, seen):
    getattr(orders, form)()(lambda m, tx=None: (seen.append(m.body), time.sleep(pace)))
    pace, operator = 0.02, another_app().queue("orders")
    orders.send_many(range(200))
    probe = Probe(app)
    with app.worker(concurrency=1) as worker:
        wait_until(lambda: seen)
        operator.pause()
        wait_until(lambda: orders.stats().running == 0)
        before = len(seen)
        probe.wait_for_the_worker()
        assert len(seen) == before < 100
        pace = 0
        operator.resume()
        wait_until(lambda: len(seen) == 200)
    assert (seen, worker.report.failed) == (list(range(200)), 0)


def test_a_pool_works_only_within_its_hours(app, note, seen, advance):
    night, day = app.queue("night", lease=3 * 3600), app.queue("day", lease=3 * 3600)
    now = datetime.now(ZoneInfo("Asia/Tokyo"))
    hours = f"{now + timedelta(hours=1):%H:%M}-{now + timedelta(hours=2):%H:%M} Asia/Tokyo"
    app.pool("off-peak", queues=[night], hours=hours)
    for queue in (night, day):
        queue.handler()(note)
        queue.send(queue.name)
    app.drain()
    assert seen == ["day"]
    with app.worker():
        advance(5400)
        wait_until(lambda: seen == ["day", "night"])


def test_a_missed_target_warns_once_and_attainment_is_recorded(app, note, advance, caplog):
    orders = app.queue("orders", targets={"high": 100, "low": 10_000})
    orders.transacted(batch=2)(note)
    orders.send_many(range(6), priority="high")
    orders.send("patient", priority="low")
    advance(101)
    orders.send("prompt", priority="high")
    app.drain()
    [warning] = [record.getMessage() for record in caplog.records if "target" in record.msg]
    assert "high" in warning
    with app.store.access.reading() as connection:
        periods = [activity for _, activity in history.read(connection, "orders", since=0)]
    assert sum(each.of(10).late for each in periods) == 6
    assert sum(each.of(10).on_time for each in periods) == 1
    assert sum(each.of(-10).on_time for each in periods) == 1


def test_a_pool_scales_from_zero_to_its_maximum_and_no_further(app, orders, seen):
    release = threading.Event()
    orders.handler()(lambda message: (seen.append(message.body), release.wait(20)))
    app.pool("elastic", queues=[orders], concurrency=(0, 5))
    probe = Probe(app)
    with app.worker():
        orders.send_many(range(20))
        wait_until(lambda: len(seen) >= 5)
        probe.wait_for_the_worker()
        most = len(seen)
        release.set()
        wait_until(lambda: len(seen) == 20)
    assert most == 5


@pytest.mark.parametrize(("options", "size"), [({}, 1), ({"batch": 8}, 8), ({"batch": 50}, 20)])
def test_a_rate_paces_evenly_unless_a_batch_was_asked_for(app, note, seen, options, size):
    orders = app.queue("orders", rate="20/h")
    orders.transacted(**options)(note)
    orders.send_many(range(30))
    probe = Probe(app)
    with app.worker():
        wait_until(lambda: len(seen) >= size)
        probe.wait_for_the_worker()
    assert seen == list(range(size))
