"""A priority in trouble is never shown as well, and the reason is given."""

import threading
from contextlib import closing
from datetime import UTC, datetime

import pytest

import ferryq
from ferryq import insight
from ferryq.insight import Reason, Status
from ferryq.monitoring import wording
from tests.support.waiting import wait_until

LONG = 10**6


def view(app, level=0, queue="mail"):
    [found] = insight.overview(app, queue).queues
    return next(each for each in found.priorities if each.priority == level)


def diagnosis(app, level=0):
    found = view(app, level)
    return found.status, found.reason


def divide(message):
    1 / message.body


@pytest.fixture
def mail(app):
    """Its worker outlives any jump of the clock."""
    return app.queue("mail", targets={"high": 100, "normal": 100}, lease=LONG, retry_delay=LONG)


@pytest.fixture
def gate():
    """An event that handlers wait for."""
    event = threading.Event()
    yield event
    event.set()


def test_nine_failures_in_ten_are_failing_until_they_succeed(app, mail, advance):
    broken = True
    app.queue("mail", attempts=1).handler()(lambda message: broken and divide(message))
    mail.send_many([0] * 9 + [1])
    app.drain()
    assert (view(app).attainment, *diagnosis(app)) == (0.1, Status.FAILING, Reason.FAILING)
    assert wording.explanations(insight.overview(app)) == [
        "mail (normal): 9 of 10 attempts failed in the last minute; it has 9 dead letters."
    ]

    advance(2 * 86400)
    app.drain()  # which sweeps the history away
    assert diagnosis(app) == (Status.FAILING, Reason.FAILING)

    broken = False
    mail.retry_dead()
    app.drain()
    assert diagnosis(app) == (Status.ON_TARGET, None)


def test_purging_what_failed_ends_the_failure(app, mail, advance):
    app.queue("mail", attempts=1).handler()(divide)
    mail.send(0)
    app.drain()
    advance(61)
    mail.purge_dead()
    assert diagnosis(app) == (Status.IDLE, None)


def test_expired_messages_count_against_attainment(app, mail, advance):
    mail.handler()(divide)
    mail.send_many([1] * 9, ttl=10)
    advance(11)
    mail.send(1)
    app.drain()
    assert (view(app).attainment, view(app).status) == (0.1, Status.FAILING)


def test_a_few_failures_make_a_priority_late(app, mail):
    mail.handler()(divide)
    mail.send_many([0] + [1] * 9)
    app.drain()
    assert (view(app).attainment, *diagnosis(app)) == (0.9, Status.LATE, Reason.FAILING)


@pytest.mark.parametrize(("dead", "status"), [(2, Status.NO_TARGET), (3, Status.FAILING)])
def test_without_a_target_over_a_tenth_dying_is_failing(app, dead, status):
    mail = app.queue("mail", attempts=1)
    mail.handler()(divide)
    mail.send_many([0] * dead + [1] * (25 - dead))
    app.drain()
    assert view(app).status is status
    mail.purge_dead()
    assert view(app).status is Status.NO_TARGET


def test_a_due_schedule_with_no_worker_needs_attention_and_is_backlog(app, mail, advance):
    mail.handler()(divide)
    mail.schedule("report", "1h", 1, priority="low")
    assert wording.explanations(insight.overview(app)) == []
    assert insight.backlog(app)["backlog"] == 0

    advance(4 * 3600)
    assert diagnosis(app, -10) == (Status.NO_WORKER, Reason.NO_WORKER)
    assert view(app, -10).explanation.endswith("its schedule 'report' is 3 h overdue.")
    assert insight.backlog(app)["queues"] == {"mail": 1}

    mail.pause("low")
    assert (view(app, -10).status, insight.backlog(app)["backlog"]) == (Status.PAUSED, 0)

    mail.resume()
    app.drain()
    assert (view(app, -10).status, insight.backlog(app)["backlog"]) == (Status.NO_TARGET, 0)


def test_messages_that_wait_to_retry_are_failing_even_after_a_success(app, mail, advance):
    mail.handler()(divide)
    mail.send_many([0, 0, 0])
    mail.send(1, delay=LONG)
    app.drain()
    advance(600)
    mail.send(1)
    app.drain()
    assert (view(app).retrying, *diagnosis(app)) == (3, Status.FAILING, Reason.FAILING)


def test_the_stored_target_judges_and_not_the_workers_own(app, database, mail, advance, caplog):
    mail.handler()(divide)
    mail.send(1)
    with closing(ferryq.App(database)) as other:
        other.queue("mail", targets={"normal": 1}).stats()
    advance(17)
    app.drain()
    assert (view(app).target, view(app).attainment, view(app).status) == (1, 0, Status.LATE)
    assert "missing its target of 1 s" in caplog.text


def test_a_changed_target_judges_what_was_already_handled(app, mail, advance):
    mail.handler()(divide)
    mail.send(1)
    advance(17)
    app.drain()
    assert view(app).status is Status.ON_TARGET
    app.queue("mail", targets={"normal": 1})
    assert (view(app).attainment, *diagnosis(app)) == (0, Status.LATE, Reason.BACKLOG)


def test_no_worker_for_the_queue_the_priority_or_the_kind(app, mail, advance):
    app.pool("fast", queues=[mail], priorities=["high", "low"])
    mail.handler(kind="known")(divide)
    for priority in ("high", "normal", "low"):
        mail.send(1, priority=priority, kind="new")
    advance(200)
    assert view(app).explanation == "No worker is running for this queue."

    with app.worker(pools=["fast"]):
        wait_until(lambda: insight.overview(app).workers)
        assert view(app).explanation == "No running pool takes this priority."
        assert diagnosis(app, 10) == (Status.LATE, Reason.NO_WORKER_FOR_KIND)
        assert diagnosis(app, -10) == (Status.NO_WORKER, Reason.NO_WORKER_FOR_KIND)
        assert "'new'" in view(app, 10).explanation
        now = insight.overview(app)
        assert wording.verdict(now)[1] == "No running worker takes: mail (normal), mail (low)"
        assert wording.explanations(now)[-1].startswith("mail (high)")


def test_the_verdict_claims_no_worker_that_has_gone(app, mail):
    mail.handler()(divide)
    mail.send(1, priority="low")
    app.drain()
    assert wording.verdict(insight.overview(app)) == (Status.IDLE, "Nothing is waiting")


def test_outside_its_hours(app, mail, advance):
    hour = datetime.now(UTC).hour
    hours = f"{(hour + 6) % 24}:00-{(hour + 7) % 24}:00"
    app.pool("night", queues=[mail], hours=hours)
    mail.handler()(divide)
    mail.send(1)
    advance(200)
    with app.worker():
        wait_until(lambda: insight.overview(app).workers)
        assert diagnosis(app) == (Status.LATE, Reason.OUTSIDE_HOURS)
        assert hours in view(app).explanation


def test_throttled(app, mail, advance):
    app.queue("mail", rate="1/h").handler()(divide)
    mail.send_many([1, 1, 1])
    advance(200)
    with app.worker() as worker:
        wait_until(lambda: worker.report.handled)
        assert diagnosis(app) == (Status.LATE, Reason.THROTTLED)


@pytest.mark.parametrize(
    ("limit", "who"), [("max_running", "The queue"), ("max_running_per_tenant", "The tenant 'ada'")]
)
def test_at_a_limit_across_workers(app, mail, advance, gate, limit, who):
    app.queue("mail", **{limit: 1}).handler()(lambda message: gate.wait(100))
    mail.send_many([1, 1], tenant="ada")
    advance(200)
    with app.worker():
        wait_until(lambda: view(app).reason is Reason.THROTTLED)
        assert view(app).explanation == f"{who} is at its {limit}."
        gate.set()


def test_cancelling_a_running_message_is_no_failure(app, mail, gate):
    mail.handler()(lambda message: (gate.wait(100), message.checkpoint(1)))
    id = mail.send(1)
    with app.worker():
        wait_until(lambda: view(app).running)
        assert mail.cancel(id, running=True)
        gate.set()
        wait_until(lambda: not view(app).running)
    assert not view(app).status.needs_attention


def test_a_blocked_key(app, mail, advance):
    mail.handler()(divide)
    mail.send(1, order_key="ada", delay=LONG)
    mail.send_many([1, 1], order_key="ada")
    advance(200)
    with app.worker():
        wait_until(lambda: insight.overview(app).workers)
        assert diagnosis(app) == (Status.LATE, Reason.BLOCKED_KEY)
        assert "'ada' holds up 2 messages" in view(app).explanation


def test_a_backlog_is_not_a_stuck_handler_until_it_stops_moving(app, mail, advance, gate):
    mail.handler()(lambda message: gate.wait(100))
    mail.send_many(range(5))
    advance(200)
    with app.worker(concurrency=1):
        wait_until(lambda: view(app).running)
        assert diagnosis(app) == (Status.LATE, Reason.BACKLOG)
        advance(200)
        assert diagnosis(app) == (Status.LATE, Reason.STUCK)
        gate.set()


def test_a_handler_that_is_stuck_in_the_only_slot_holds_up_other_priorities(shop, gate):
    mail = shop.queue("mail", targets={"high": 100}, lease=LONG)
    mail.handler()(lambda message: gate.wait(100))
    mail.send(1)
    with shop.worker(concurrency=1):
        wait_until(lambda: view(shop).running)
        mail.send(1, priority="high")
        shop.store.database.skew.seconds += 200
        wait_until(lambda: diagnosis(shop, 10) == (Status.LATE, Reason.STUCK))
        gate.set()


def test_without_a_target_a_hung_handler_is_stuck_but_a_slow_backlog_is_not(shop, gate):
    clock, mail = shop.store.database.skew, shop.queue("mail", lease=LONG)
    mail.handler()(lambda message: message.body == "hangs" and gate.wait(100))
    mail.pause()
    mail.send_many(["quick", "hangs"])
    with shop.worker(concurrency=1):
        wait_until(lambda: insight.overview(shop).workers)
        clock.seconds += 3600
        mail.resume()
        wait_until(lambda: view(shop).running)
        assert diagnosis(shop) == (Status.NO_TARGET, None)

        wait_until(lambda: view(shop).handling_rate)
        wait_until(lambda: insight.overview(shop).workers[0].pools[0].busy)
        clock.seconds += 500
        assert diagnosis(shop) == (Status.NO_TARGET, None)

        clock.seconds += 200
        assert diagnosis(shop) == (Status.STUCK, Reason.STUCK)
        assert wording.verdict(insight.overview(shop)) == (Status.STUCK, "Stuck: mail (normal)")
        gate.set()
        wait_until(lambda: not wording.explanations(insight.overview(shop)))


def test_a_pause_shows_on_a_priority_that_has_no_messages(app):
    app.queue("mail").pause("low")
    [queue] = (now := insight.overview(app)).queues
    assert (queue.status, queue.priorities) == (Status.PAUSED, [])
    assert wording.verdict(now) == (Status.PAUSED, "Paused: mail (priority low)")
