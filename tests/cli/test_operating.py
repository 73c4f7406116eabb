import pytest

import ferryq

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def test_migrate_creates_the_tables_and_can_be_repeated(command, sql):
    assert command.json("migrate")["schema_version"] == 2
    assert sql("select version from ferryq_meta") == [(2,)]
    assert "schema version 2" in command("migrate")


def test_stats_shows_priorities_pauses_and_blocked_keys(command, app):
    orders = app.queue("orders")
    orders.send_many(range(3), priority="high")
    orders.send("first", order_key="cart", delay=3600)
    orders.send("second", order_key="cart")
    assert command("pause", "orders", "--priority", "low") == "orders is paused for priority low.\n"

    found = command.json("stats", "orders")
    assert (found["by_priority"]["10"]["ready"], found["delayed"]) == (3, 1)
    assert found["paused"] == list(range(-100, 0))
    assert [(key["key"], key["waiting"]) for key in found["blocked_keys"]] == [("cart", 1)]
    app.queue("refunds").send(1)
    shown = command("stats")
    assert ["refunds", "all", "1"] in [line.split()[:3] for line in shown.splitlines()]
    assert ["high", "3", "0", "0", "0"] in [line.split()[:5] for line in shown.splitlines()]
    assert "'cart': its first message is delayed" in shown

    assert command("resume", "orders") == "orders is not paused.\n"
    assert not orders.stats().paused


@sqlite_only
def test_peek_shows_the_most_urgent_and_claims_nothing(command, app):
    orders = app.queue("orders")
    orders.send({"item": "tea"})
    orders.send(b"\xff\x00", priority="high")
    raw, tea = command.json("peek", "orders")
    assert (raw["body"], raw["body_encoding"], tea["body"]) == ("/wA=", "base64", {"item": "tea"})
    assert orders.stats().ready == 2
    assert "did you mean 'orders'?" in command.error("peek", "ordres")


def test_dead_letters_are_shown_retried_and_purged(command, app):
    orders = app.queue("orders", attempts=1)
    orders.handler()(lambda message: 1 / 0)
    orders.send_many(ferryq.Outgoing(name, id=name) for name in "abc")
    app.drain()

    assert [letter["id"] for letter in command.json("dead", "list", "orders")] == ["c", "b", "a"]
    assert "Traceback" in command("dead", "show", "orders", "b")
    assert "--all" in command.error("dead", "purge", "orders")
    assert "no dead letter 'z'" in command.error("dead", "purge", "orders", "a", "z")
    assert command("dead", "retry", "orders", "a") == "Retried 1 dead letter.\n"
    assert command.json("dead", "purge", "orders", "--all") == {"purged": 2}
    assert (orders.stats().ready, orders.stats().dead) == (1, 0)


@sqlite_only
def test_dead_letters_are_grouped_paged_and_changed_by_a_filter(command, app):
    orders = app.queue("orders", attempts=1)
    orders.handler()(lambda message: int(message.body))
    orders.send_many(["x1", "x2", "x3", None], kind="sum")
    app.drain()

    first = command.run("dead", "list", "orders", "--reason", "valueerror", "-n", 2)
    assert first.stdout.splitlines()[-1].split()[0] == "3"
    after = first.stderr.split("--after ")[1].split()[0]
    rest = command.json("dead", "list", "orders", "--reason", "ValueError", "--after", after)
    assert [letter["body"] for letter in rest] == ["x1"]

    largest, _ = command.json("dead", "causes", "orders", "--since", "1h")
    assert command.json("dead", "causes", "orders", "--cause", largest["cause"]) == [largest]
    orders.send("x4", kind="sum")
    app.drain()
    shown = ["--cause", largest["cause"], "--kind", "sum", "--until", largest["last"]]
    assert command("dead", "purge", "orders", *shown) == "Purged 3 dead letters.\n"
    assert [letter.body for letter in orders.dead_letters()] == [None, "x4"]


@sqlite_only
def test_an_id_that_reaches_more_than_one_message_is_refused(command, app):
    orders = app.queue("orders", attempts=1, dedupe_window=0)
    orders.handler()(lambda message: 1 / 0)
    for body in ("first", "second"):
        orders.send(body, id="7")
        app.drain()
    with orders.session("cart") as cart:
        cart.send("tea", id="8")
        cart.send("cake")
    app.drain()

    assert "only be deleted whole" in command.error("dead", "purge", "orders", "8")
    oldest = command.error("dead", "purge", "orders", "7").split()[-1]
    assert command("dead", "purge", "orders", oldest) == "Purged 1 dead letter.\n"
    [match] = command.json("find", "7")
    assert (match["queue"], match["body"]) == ("orders", "second")


def test_subscriptions_steer_the_next_send(command, app):
    command("subscriptions", "set", "events", "eu", "--filter", '{"region": "EU"}')
    command("subscriptions", "set", "events", "big", "--filter", "amount > 100")
    records = '{"region": "EU", "amount": 5}\n{"region": "US", "amount": 500}\n'
    fields = ["--property-field", "region", "--property-field", "amount"]
    command("send", "events", *fields, input=records)
    assert [letter.body["amount"] for letter in app.queue("events/eu").peek()] == [5]
    assert [letter.body["amount"] for letter in app.queue("events/big").peek()] == [500]

    assert "--discard" in command.error("subscriptions", "remove", "events", "eu")
    command("subscriptions", "remove", "events", "eu", "--discard")
    remaining = command.json("subscriptions", "list")
    assert remaining == [{"topic": "events", "name": "big", "filter": "amount > 100"}]

    command("subscriptions", "remove", "events", "big", "--discard")
    assert command("subscriptions", "remove", "events") == "Removed the topic events.\n"


@sqlite_only
def test_looking_stores_nothing_from_the_settings_file(command, app):
    orders = app.queue("orders", priority_rules={"vip = TRUE": "high"})
    orders.send("tea")
    command.write("ferryq.toml", "[queues.orders]\npriority_rules = {}")
    command("stats")
    command("peek", "orders")
    assert orders.find(orders.send("cake", properties={"vip": True})).priority == 10


def test_config_applies_to_an_app_that_is_used_on_import(cli):
    cli.write("ferryq.toml", 'database = "dev.db"')
    cli.write("live.toml", 'database = "live.db"')
    handle = "app.queue('orders').handler()(print)\napp.queue('orders').stats()"
    cli.write("shop.py", f"import ferryq\napp = ferryq.App()\n{handle}")
    cli.write("fixed.py", f"import ferryq\napp = ferryq.App(config='ferryq.toml')\n{handle}")
    cli("send", "orders", "--config", "live.toml", input="[1]")

    assert "1 handled" in cli("worker", "shop:app", "--config", "live.toml", "--drain")
    assert "drop --config" in cli.error("worker", "fixed:app", "--config", "live.toml")
