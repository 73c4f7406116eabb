"""A fault in one message, queue or process holds up only what it concerns."""

import os
import signal
import time
from contextlib import closing

import pytest

import ferryq
from tests.faults.scene import SHORT_LEASE
from tests.support.waiting import wait_until


def ask_for_a_price(stage):
    with closing(ferryq.App(stage.database)) as app:
        prices, jobs = app.queue("prices"), app.queue("jobs", lease=SHORT_LEASE)
        prices.handler()(lambda message: 350)

        @jobs.handler()
        def export(message):
            stage.note("started")
            if len(stage.noted("started")) <= 2:
                os.kill(os.getpid(), signal.SIGKILL)
            stage.note(f"price {prices.request('tea').result(30)}")

        app.worker().run()


def test_a_twice_killed_message_does_not_stop_the_other_queues(scene):
    scene.queue.send("export")
    for _ in range(2):
        assert scene.start(ask_for_a_price).wait() == -signal.SIGKILL
    scene.start(ask_for_a_price)
    scene.wait_for("price 350", timeout=20)


def freeze_once_with_messages_in_hand(stage, jobs, message):
    stage.note(f"ran {message.body}")
    if message.body % 50 == 49 and not stage.noted("froze"):
        time.sleep(0.1)  # The worker's own writes end first, or it would keep SQLite's lock.
        if jobs.stats().running > 1:
            stage.note("froze")
            signal.raise_signal(signal.SIGSTOP)


def test_a_resumed_worker_starts_nothing_that_another_has_taken_over(scene):
    scene.queue.send_many(range(400))
    frozen = scene.start(serve_on_one_slot)
    wait_until(lambda: frozen.frozen)
    assert scene.queue.stats().running > 1
    unstarted = [n for n in range(400) if not scene.noted(f"ran {n}")]
    other = scene.start(serve_on_one_slot)
    scene.wait_until_settled()
    other.stop()
    frozen.resume()
    scene.queue.send(400)
    scene.wait_for("ran 400")
    assert {pid for n in unstarted for pid in scene.noted(f"ran {n}")} == {other.pid}


def serve_on_one_slot(stage):
    with closing(ferryq.App(stage.database)) as app:
        jobs = app.queue("jobs", lease=SHORT_LEASE)
        jobs.handler()(lambda message: freeze_once_with_messages_in_hand(stage, jobs, message))
        app.worker(concurrency=1).run()


def refuse(scene, event, condition, table="ferryq_messages"):
    """Has the database refuse some changes to one of Ferryq's tables."""
    if scene.on_postgres:
        scene.sql(
            "create function refuse() returns trigger language plpgsql "
            "as $$ begin raise 'not allowed here'; end $$"
        )
        action = f"when ({condition}) execute function refuse()"
    else:
        action = f"when {condition} begin select raise(abort, 'not allowed here'); end"
    scene.sql(f"create trigger refuse before {event} on {table} for each row {action}")


REFUSALS = {
    "claim": ("update", "new.queue = 'jobs'"),
    "failure": ("update", "new.reason is not null"),
    "acknowledgement": ("delete", "old.queue = 'jobs'"),
}


@pytest.fixture(params=REFUSALS)
def refused(request, scene):
    scene.queue.handler()(lambda message: 1 / (request.param != "failure"))
    scene.queue.send("refused")
    refuse(scene, *REFUSALS[request.param])


@pytest.mark.usefixtures("refused")
def test_a_refusal_is_logged_as_one_and_holds_up_only_its_own_queue(scene, caplog):
    mail = scene.app.queue("mail")
    mail.handler()(lambda message: "sent")
    with scene.app.worker(grace=0):
        wait_until(lambda: any(record.levelname == "ERROR" for record in caplog.records))
        assert [mail.request(n).result(20) for n in range(3)] == ["sent"] * 3
    [error] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert error.startswith("jobs: cannot")
    assert "not allowed here" in error
    assert "outage" not in caplog.text


@pytest.mark.usefixtures("refused")
def test_a_refusal_ends_a_drain_with_its_cause(scene):
    with pytest.raises(ferryq.StorageError, match="not allowed here"):
        scene.app.drain()


def test_a_timer_whose_first_tick_is_refused_starts_once_the_refusal_ends(scene, caplog):
    scene.queue.stats()
    refuse(scene, "insert", "true", table="ferryq_moments")
    ticks = []
    scene.app.timer("* * * * * *", name="beat")(lambda message, tx: ticks.append(message))
    with scene.app.worker():
        wait_until(lambda: "cannot send its tick" in caplog.text)
        scene.sql("drop trigger refuse" + " on ferryq_moments" * scene.on_postgres)
        wait_until(lambda: ticks)


def test_a_worker_whose_tables_vanish_stops_and_says_why(scene):
    scene.queue.handler()(lambda message: scene.sql("drop table ferryq_workers"))
    scene.queue.send("drop")
    with pytest.raises(ferryq.StorageError, match=r"ferryq_workers|tables"):
        scene.app.worker(grace=0).run()
