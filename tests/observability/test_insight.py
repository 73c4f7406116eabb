import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import ferryq
from ferryq import insight
from ferryq.insight import Status
from ferryq.monitoring import wording
from ferryq.monitoring.waits import percentile
from ferryq.storage import history, sampling
from tests.support.waiting import wait_until


@pytest.fixture
def orders(app):
    orders = app.queue("orders", targets={"high": 100}, attempts=2, retry_delay=0)

    @orders.transacted(batch=10)
    def record(message, tx):
        if message.body == "bad":
            raise ValueError

    return orders


def levels(app):
    return {view.priority: view for view in insight.overview(app).queues[0].priorities}


def test_arrivals_are_seen_with_no_worker_and_fade_after_a_minute(app, orders, advance):
    orders.send_many(range(500))
    advance(300)
    orders.send_many(range(120))
    orders.send_many(range(30), priority="high", delay=999)

    assert {at: view.arrival_rate for at, view in levels(app).items()} == {10: 0.5, 0: 2}
    assert levels(app)[0].status is Status.NO_WORKER
    advance(61)
    assert levels(app)[0].arrival_rate == 0


def test_draining_an_old_backlog_is_not_mistaken_for_arrivals(app, orders, advance):
    orders.send_many(range(120))
    advance(300)
    orders.send_many(range(60))
    app.drain()
    orders.send_many(range(30))

    assert (levels(app)[0].arrival_rate, levels(app)[0].handling_rate) == (1.5, 3)


def test_waits_and_attainment_add_up_across_workers(app, orders, advance):
    orders.send_many(range(10), priority="high")
    advance(1000)
    app.drain()
    orders.send_many(range(30), priority="high")
    app.drain()

    high = levels(app)[10]

    assert (high.target, high.attainment, high.status) == (100, 0.75, Status.LATE)
    assert high.wait_p50 < 30
    assert high.wait_p95 == pytest.approx(1000, rel=0.25)
    assert wording.verdict(insight.overview(app))[1] == "Missing the target: orders (high)"


def test_a_promise_is_idle_then_kept_then_paused(app, orders):
    assert levels(app)[10].status is Status.IDLE
    orders.send(1, priority=7)
    app.drain()
    assert {at: view.status for at, view in levels(app).items()} == {7: Status.ON_TARGET}
    orders.pause("high")
    orders.send(2, priority=7)
    assert levels(app)[7].status is Status.PAUSED
    assert insight.backlog(app)["backlog"] == 0


@pytest.mark.parametrize("attempts", [1, 5])
def test_a_priority_that_only_fails_is_not_idle(app, attempts):
    mail = app.queue("mail", attempts=attempts, retry_delay=600)
    mail.handler()(lambda message: 1 / message.body)
    mail.send(0)
    app.drain()
    assert levels(app)[0].status.needs_attention
    assert wording.verdict(insight.overview(app))[1] == "Failing: mail (normal)"

    mail.send(1)
    app.drain()
    assert levels(app)[0].status is Status.NO_TARGET


def test_a_starved_priority_is_late_before_anything_is_handled(app, advance):
    mail = app.queue("mail", targets={"low": 100})
    mail.handler(kind="known")(lambda message: None)
    mail.send(1, priority="low", kind="unknown")
    advance(200)
    with app.worker():
        wait_until(lambda: insight.overview(app).workers)
        assert (levels(app)[-10].status, levels(app)[-10].attainment) == (Status.LATE, None)


def test_a_priority_whose_handlers_all_hang_is_late(app, advance):
    mail = app.queue("mail", targets={"normal": 100}, lease=3600)
    started, released = threading.Event(), threading.Event()
    mail.handler()(lambda message: (started.set(), released.wait(60)))
    mail.send(1)
    with app.worker():
        assert started.wait(60)
        before = levels(app)[0]
        advance(200)
        after = levels(app)[0]
        released.set()

    assert (before.status, after.status) == (Status.ON_TARGET, Status.LATE)
    assert (after.ready, after.running, after.oldest_age >= 200) == (0, 1, True)


def test_batches_retries_and_dead_letters(app, orders):
    orders.send_many(range(25))
    app.drain()
    [queue] = insight.overview(app).queues
    assert (queue.commits, queue.closed) == (3, {"full": 2, "nothing_ready": 1})
    assert queue.messages_per_commit == 25 / 3

    orders.send("bad")
    app.drain()
    [queue] = insight.overview(app).queues
    assert (queue.rollbacks, queue.dead, queue.in_singles) == (2, 1, False)
    assert levels(app)[0].retry_rate == levels(app)[0].dead_letter_rate == 1 / 60


def test_a_live_worker_shows_its_pools_and_its_stretch_of_singles(sqlite_path, postgres_url):
    def watch(database):
        with closing(ferryq.App(database)) as app:
            orders = app.queue("orders", attempts=1)
            orders.transacted(batch=10)(lambda message, tx: 1 / message.body)
            app.pool("fast", queues=[orders], concurrency=3)
            orders.send_many([1, 0, 2])
            with app.worker():
                wait_until(lambda: insight.overview(app).queues[0].in_singles, pause=0.25)
                [worker] = insight.overview(app).workers
            assert insight.overview(app).workers == []
            return [(pool.name, pool.queues, pool.size) for pool in worker.pools]

    with ThreadPoolExecutor() as side_by_side:  # A worker first reports after some seconds.
        pools = list(side_by_side.map(watch, [sqlite_path, postgres_url]))
    assert pools == [[("fast", ["orders"], 3)]] * 2


def test_a_lapsed_worker_is_not_live(app, sql):
    now = insight.overview(app).at
    for pid, until in ((1, now - 1), (2, now + 999)):
        details = f'{{"host": "h", "pid": {pid}, "pools": []}}'
        sql("insert into ferryq_workers values (?, ?, ?)", (pid, until, details))
    assert [worker.pid for worker in insight.overview(app).workers] == [2]


def test_the_timeline_recovers_depth_from_when_no_worker_ran(app, orders, advance):
    orders.send_many(range(100))
    advance(600)
    orders.send_many(range(50))
    advance(600)
    app.drain()
    advance(600)
    orders.send_many(range(5))
    advance(120)

    timeline = insight.timeline(app, "orders", "1h")

    [normal] = timeline.priorities
    minutes_ago = [40, 27, 17, 7, 0]
    assert [normal.depth[-1 - ago] for ago in minutes_ago] == [0, 100, 150, 0, 5]
    assert sum(filter(None, normal.arrival_rate)) * timeline.step == pytest.approx(155)
    assert sum(filter(None, normal.handling_rate)) * timeline.step == pytest.approx(150)
    assert max(filter(None, timeline.messages_per_commit)) == 10
    with pytest.raises(ferryq.ConfigError, match="from a minute to a day"):
        insight.timeline(app, "orders", "2d")


@pytest.mark.parametrize(
    ("action", "depths"),
    [("stats", [0, 3, 0]), ("retry_dead", [0, 3, 3]), ("purge_dead", [0, 0, 0])],
)
def test_dead_letters_add_no_depth_before_they_were_sent(app, orders, advance, action, depths):
    orders.send_many(["bad"] * 3)
    advance(600)
    app.drain()
    advance(600)
    getattr(orders, action)()

    [normal] = insight.timeline(app, "orders", "1h").priorities

    assert [normal.depth[-1 - minutes_ago] for minutes_ago in (30, 15, 5)] == depths


def test_of_too_many_dead_letters_to_read_the_workers_records_tell(app, orders, advance, multiply):
    many = sampling.FEW + 10_000
    orders.send("bad")
    advance(600)
    app.drain()
    multiply(many)
    with app.store.database.transaction() as connection:
        history.store(
            connection, {"orders": history.Activity({0: history.PriorityActivity(dead=many)})}
        )
    advance(600)

    [normal] = insight.timeline(app, "orders", "1h").priorities

    depths = [normal.depth[-1 - minutes_ago] for minutes_ago in (30, 15, 5)]
    assert depths == pytest.approx([0, many, 0], abs=many / 100)


def test_old_history_is_merged_by_the_minute_and_loses_nothing(app, advance, sql):
    def activity():
        done = history.PriorityActivity(handled=3, late=1, waits={4: 3})
        return history.Activity({0: done}, commits=1, closed={"full": 1})

    for _ in range(360):
        with app.store.access.writing() as connection:
            history.store(connection, {"orders": activity()})
        advance(4.9)

    with app.store.access.reading() as connection:
        records = history.read(connection, "orders", 0)
    assert len(records) < 290
    total = history.Activity.total(each for _, each in records)
    assert total == history.Activity.total(activity() for _ in range(360))


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (wording.share(0.99999), "99.9%"),
        (wording.share(0.29), "29%"),
        (wording.duration(0.25), "250 ms"),
        (wording.duration(0.9999), "1 s"),
        (wording.duration(9000), "2.5 h"),
        (wording.count(9_987_654, estimated=True), "~9,990,000"),
        (wording.count(12, estimated=True), "12"),
    ],
)
def test_wording(said, expected):
    assert said == expected


@pytest.mark.parametrize(("on_time", "is_within"), [(100, True), (95, True), (94, False)])
def test_a_percentile_falls_on_the_same_side_of_the_target_as_attainment(on_time, is_within):
    target = history.WAIT_EDGES[49] * 1.1
    done = history.PriorityActivity(100, on_time=on_time, late=100 - on_time, waits={50: 100})
    assert (percentile(done, 0.95, target) <= target) == is_within


def test_a_priority_whose_pool_is_not_running_has_no_worker(app, orders):
    app.pool("fast", queues=["orders"], priorities=["high"])
    orders.send(1, priority="low")
    with app.worker(pools=["fast"]):
        wait_until(lambda: insight.overview(app).workers)
        assert levels(app)[-10].status is Status.NO_WORKER
