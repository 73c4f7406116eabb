"""PostgreSQL carries out a plan in SQL and SQLite in Python, and both must store the same."""

from contextlib import closing
from datetime import UTC, datetime

import psycopg
import psycopg2
import pytest

import ferryq
from ferryq.storage import spool


def test_a_session_takes_its_kind_and_priority_from_the_messages_that_are_left(app):
    orders = app.queue("orders", priority_rules={"vip = true": "high"})
    orders.send("first", id="seen")
    with orders.session("cart") as cart:
        cart.send("repeat", id="seen", kind="dropped", properties={"vip": True})
        for number in range(20):
            cart.send(number, id=f"line {number}", kind="kept")

    status = orders.job(cart.id).status()
    assert (status.kind, status.priority) == ("kept", 0)
    assert [letter.body for letter in orders.peek(None)] == ["first", *range(20)]
    assert orders.find("line 19").body == 19
    assert orders.find("seen").body == "first"


def test_a_replaced_job_keeps_its_attempts_and_progress(app):
    orders = app.queue("orders", retry_delay=9999, keep_results="1h")

    @orders.handler()
    def fail_halfway(message):
        message.checkpoint({"page": "två"})
        raise KeyError

    first = orders.send(1, debounce="key", priority=3)
    app.drain()
    orders.send(2, debounce="key")
    status = orders.job(first).status()
    assert (status.state, status.priority, status.attempt) == ("cancelled", 3, 1)
    assert status.progress == {"page": "två"}


def test_a_job_whose_properties_hold_a_nul_is_replaced(app):
    orders = app.queue("orders")
    orders.handler()(lambda message: message.body)
    first, last = (orders.request(n, debounce="key", properties={"text": "\0"}) for n in range(2))
    assert app.drain().handled == 1
    assert last.result(30) == 1
    with pytest.raises(ferryq.Cancelled, match="replaced"):
        first.result(30)


def test_a_chunk_that_is_refused_undoes_the_chunks_before_it(app):
    orders = app.queue("orders")
    too_late = ferryq.Outgoing(2, at=datetime(2900, 1, 1, tzinfo=UTC), ttl=5)
    with app.transaction():
        orders.send("kept")
        with pytest.raises(ferryq.InvalidMessage, match="ttl"):
            orders.send_many([*range(spool.CHUNK_DRAFTS), too_late])
    assert [letter.body for letter in orders.peek()] == ["kept"]


@pytest.mark.parametrize("connect", [psycopg.connect, psycopg2.connect])
def test_text_that_the_callers_connection_cannot_carry_undoes_the_whole_send(postgres_url, connect):
    with (
        closing(ferryq.App(postgres_url)) as app,
        closing(connect(postgres_url, client_encoding="LATIN1")) as tx,
    ):
        orders = app.queue("orders")
        orders.send("kept", tx=tx)
        with pytest.raises(ferryq.InvalidMessage, match="client_encoding=UTF8"):
            orders.send_many([*range(spool.CHUNK_DRAFTS), ferryq.Outgoing(1, kind="日本")], tx=tx)
        tx.commit()
        assert [letter.body for letter in orders.peek()] == ["kept"]
