"""Trouble with one row of the outbox, or with the broker, must not spread."""

import psycopg
import pytest

from ferryq.brokers import outbox
from ferryq.brokers.rabbitmq import wire
from tests.support.waiting import wait_until


@pytest.fixture
def broker_kind():
    return "rabbitmq"


def test_an_unexpected_error_costs_only_its_own_row(shop, monkeypatch):
    encode = wire.encode
    monkeypatch.setattr(wire, "encode", lambda it: 1 / 0 if it.body == b'"bad"' else encode(it))
    shop.orders.send_many(["before", "bad", "after"])
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == ["before", "after"]
    [letter] = shop.orders.dead_letters()
    assert letter.body == "bad"
    assert "ZeroDivisionError" in letter.reason


@pytest.mark.parametrize("stamp", ["null", "'{'"])
def test_a_damaged_row_becomes_a_dead_letter(shop, postgres_url, stamp):
    with psycopg.connect(postgres_url) as own:
        shop.orders.send_many([1, 2, 3], tx=own)
        own.execute(f"update ferryq_messages set extras = {stamp} where body = '2'")
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == [1, 3]
    assert [(it.body, it.reason) for it in shop.orders.dead_letters()] == [(2, outbox.DAMAGED)]


def test_a_workers_relay_outlives_an_unexpected_error(shop, postgres_url, monkeypatch, caplog):
    shop.orders.transacted()(shop.record)
    with shop.app.worker():
        with monkeypatch.context() as patch:
            patch.setattr(outbox.Relay, "step", lambda _: 1 / 0)
            with psycopg.connect(postgres_url) as own:
                shop.orders.send("tea", tx=own)
            wait_until(lambda: "division by zero" in caplog.text)
        wait_until(lambda: shop.sales == ["tea"])
