"""A worker goes on with all else while the broker keeps it from one thing."""

import threading

import pytest

from tests.support.waiting import wait_until


@pytest.fixture
def mail(shop):
    """A second queue. Both record sales."""
    mail = shop.app.queue(f"{shop.orders.name}-mail")
    shop.app.provision()
    for queue in (shop.orders, mail):
        queue.transacted()(shop.record)
    return mail


def test_a_level_that_is_not_provisioned_holds_up_nothing_else(shop, mail, caplog):
    with shop.app.worker():
        shop.app.queue(shop.orders.name, levels={"urgent": 50, "normal": 0}).send("normal")
        wait_until(lambda: f"{shop.orders.name}.urgent" in caplog.text)
        mail.send("mail")
        shop.orders.send("still normal")
        wait_until(lambda: {"mail", "still normal"} <= set(shop.sales))
        shop.app.provision()
        shop.orders.send("urgent", priority=50)
        wait_until(lambda: "urgent" in shop.sales)
    assert sorted(shop.sales) == ["mail", "normal", "still normal", "urgent"]


@pytest.mark.parametrize("broker_kind", ["rabbitmq"])
def test_a_broker_that_does_not_answer_at_a_pause_holds_up_nothing_else(shop, mail, monkeypatch):
    asked, released, answered = threading.Event(), threading.Event(), threading.Event()

    def frozen(lane):
        asked.set()
        released.wait(60)
        answered.set()
        return 0

    try:
        with shop.app.worker():
            monkeypatch.setattr(shop.app.store.broker, "_depth", frozen)
            shop.orders.pause("low")
            assert asked.wait(20)
            mail.send("mail")
            shop.orders.send("from the database", delay=0.01)
            wait_until(lambda: len(shop.sales) == 2)
        assert not answered.is_set()
    finally:
        released.set()
