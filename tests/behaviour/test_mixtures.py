"""Features that work alone must work together: seeded mixtures of them, on competing workers."""

import random
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.needs("order_key", "session", "tenant")
UNITS = 80


def declare(app, chance, ledger):
    orders = app.queue(
        "orders",
        retry_delay=chance.choice([0, 0.005]),
        aging=chance.choice([None, 0.01]),
        rate=chance.choice([None, None, "2000/s"]),
    )
    batching = {
        "batch": chance.choice([1, 4, 30, "auto"]),
        "concurrent": chance.random() < 0.5,
        "on_abort": chance.choice(["singles", "isolate"]),
    }

    def write(message, tx):
        ledger.write(tx, f"{message.order_key}:{message.body['n']}")
        if message.attempt <= message.body["failures"]:
            raise ValueError

    def plain(message):
        message.checkpoint()
        with app.transaction() as tx:
            write(message, tx)

    orders.transacted("each", **batching)(write)
    orders.transacted_many("list", **batching)(lambda all, tx: [write(one, tx) for one in all])
    orders.handler("plain")(plain) if chance.random() < 0.5 else orders.transacted("plain")(write)
    app.pool(
        "declared",
        queues=[orders],
        priorities=chance.choice([None, ["high"], ["low", "normal"]]),
        weights=chance.choice([None, {"high": 3}]),
        concurrency=chance.choice([1, 3, (0, 4)]),
    )


def send_unit(orders, n, chance):
    """Gives how many messages it sent."""
    options = {
        "priority": chance.choice([-10, 0, 0, 5, 10]),
        "kind": chance.choice(["each", "each", "list", "plain"]),
        "tenant": chance.choice([None, "a", "b"]),
        "order_key": chance.choice([None, "x", "y", "z"]),
        "delay": chance.choice([None] * 9 + [0.02]),
    }
    failures = chance.choice([0] * 9 + [1, 2])
    if options["kind"] == "plain" or chance.random() < 0.8:
        orders.send({"n": 2 * n, "failures": failures}, **options)
        return 1
    with orders.session("cart", **options) as session:
        session.send({"n": 2 * n, "failures": 0})
        session.send({"n": 2 * n + 1, "failures": failures})
    return 2


@pytest.mark.parametrize("seed", range(4))
def test_every_message_commits_once_and_keys_stay_in_order(orders, another_app, ledger, seed):
    chance, apps = random.Random(seed), [another_app(), another_app()]
    sent = sum(send_unit(orders, n, chance) for n in range(UNITS // 2))
    with ExitStack() as workers:
        for app in apps:
            declare(app, random.Random(seed), ledger)
            workers.enter_context(app.worker(concurrency=2))
        sent += sum(send_unit(orders, n, chance) for n in range(UNITS // 2, UNITS))
        wait_until(lambda: not orders.stats().by_priority, timeout=60)

    by_key = defaultdict(list)
    for key, n in (item.split(":") for item in ledger.items):
        by_key[key].append(int(n))
    assert sum(map(len, by_key.values())) == sent
    assert all(by_key[key] == sorted(by_key[key]) for key in "xyz")
