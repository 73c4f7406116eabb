"""Receipts stay small, and still tell every repeat."""

import hashlib
from contextlib import closing

import msgspec
import pytest
from pika import BasicProperties

import ferryq
from ferryq.brokers import packing, receipts
from ferryq.brokers.rabbitmq import wire
from ferryq.model.rows import Draft
from tests.brokers.helpers import envelope

DAY = 24 * 3600


def delivered(app, envelopes):
    declarations = app.store.declarations()
    return [packing.row_of(declarations, "orders", each) for each in envelopes]


def sent_one_by_one(app, count):
    declarations = app.store.declarations()
    sends = (packing.envelopes(declarations, "orders", [Draft(b"1")], 0) for _ in range(count))
    return delivered(app, [sent for [sent] in sends])


def take(app, rows, queue="orders", window=DAY):
    """Insert receipts, and count the rows that had none."""
    with app.store.access.writing() as connection:
        return len(receipts.insert(connection, queue, rows, window))


def sweep(app):
    with app.store.access.writing() as connection:
        receipts.sweep(connection)


def sweep_all(app, sql):
    while sql("select count(*) from ferryq_receipts") != [(0,)]:
        sweep(app)
    sweep(app)


def test_the_receipts_of_one_sender_share_rows(app, sql):
    rows = sent_one_by_one(app, 5000)
    handled, waiting = rows[::2], rows[1::2]
    assert take(app, handled) == 2500
    with app.store.access.reading() as connection:
        assert receipts.need_sweeping(connection)
    sweep_all(app, sql)
    assert take(app, handled) == 0
    assert take(app, rows) == len(waiting)
    sweep_all(app, sql)
    assert take(app, rows) == 0
    assert sql("select count(*) from ferryq_folded_receipts")[0][0] < 30
    assert take(app, rows, "another queue") == 5000


def test_a_shared_row_lasts_as_long_as_its_latest_receipt(app, sql):
    rows = delivered(app, [envelope(1, token=token) for token in ("aa01", "aa02", "not hex", "x")])
    take(app, rows[1:], window=2 * DAY)
    sweep_all(app, sql)
    take(app, rows[:1])
    for days, forgotten in [(1.5, 0), (2.5, 4)]:
        app.store.database.skew.seconds = days * DAY
        sweep_all(app, sql)
        assert take(app, rows) == forgotten


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_folding_hides_no_receipt_from_an_older_snapshot(app, database):
    rows = sent_one_by_one(app, 1)
    with closing(ferryq.App(database)) as other, other.store.access.reading() as late:
        late.execute("begin isolation level repeatable read", {})
        assert receipts.unreceipted(late, "orders", rows)
        take(app, rows)
        sweep(app)
        with pytest.raises(ferryq.StorageError, match="could not serialize"):
            receipts.insert(late, "orders", rows, DAY)
        late.rollback()


def foreign(**headers):
    return wire.decode(BasicProperties(message_id="order-1", headers=headers), b"tea")


@pytest.mark.parametrize(
    "added",
    [
        *("x-delivery-count", "x-acquired-count", "x-not-yet-invented-count", "timestamp_in_ms"),
        *("x-death", "x-first-death-queue", "x-last-death-reason", "x-shovelled", "CC"),
    ],
)
def test_no_header_that_rabbitmq_adds_changes_a_token(added):
    assert foreign(shop="north", **{added: 1}).token == foreign(shop="north").token
    assert foreign(shop="north", **{added: 1}).token != foreign(shop="south").token


def test_whatever_a_producer_varies_makes_another_message(app):
    variations = [
        {},
        *({"headers": {name: value}} for name in ("x-request-id", "x-tenant") for value in "ab"),
        *({"headers": {"account": bytes([value])}} for value in (128, 129)),
        *({"message_id": bytes([value])} for value in (128, 129)),
        *({label: "a"} for label in ("correlation_id", "reply_to", "app_id", "user_id")),
    ]
    for labels in variations:
        properties = BasicProperties(**{"message_id": "1"} | labels)
        assert [take(app, delivered(app, [wire.decode(properties, b"tea")])) for _ in "12"] == [
            1,
            0,
        ]


@pytest.mark.parametrize("headers", [{"shop": "north"}, {"x-request-id": "7"}])
def test_a_receipt_of_the_first_release_still_tells_a_repeat(app, headers):
    labels = msgspec.json.encode(["order-1", None, None, headers], order="sorted")
    take(app, delivered(app, [envelope(1, token=hashlib.sha256(labels + b"tea").hexdigest())]))
    again = delivered(app, [foreign(**headers, **{"x-acquired-count": 1})])
    with app.store.access.reading() as connection:
        assert not receipts.unreceipted(connection, "orders", again)
    assert take(app, again) == 0
