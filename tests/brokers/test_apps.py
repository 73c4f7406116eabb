"""What an app must do alike on both brokers, beyond the behavioural suite."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

import ferryq
from ferryq.brokers import outbox
from ferryq.brokers.layout import QueueLayout
from tests.brokers.helpers import LACKS, PatientApp, envelope
from tests.support.rabbitmq import PASSWORD
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")
on_rabbitmq = pytest.mark.parametrize("broker_kind", ["rabbitmq"])


@pytest.fixture
def python(postgres_url, broker_setting, tmp_path):
    def run(*arguments, **options):
        environment = {"FERRYQ_DATABASE": postgres_url, "FERRYQ_BROKER": broker_setting}
        command = [sys.executable, *arguments]
        options |= {"capture_output": True, "text": True, "timeout": 90}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, **options)

    return run


@pytest.fixture
def start_behind_proxy(postgres_url, broker_setting, broker_proxy, shop):
    """Starts a process whose `orders` reaches the broker through the proxy."""

    def start(code):
        opening = "import sys, ferryq\napp = ferryq.App(sys.argv[1], broker=sys.argv[2])\n"
        opening += "orders = app.queue(sys.argv[3])\n"
        settings = postgres_url, broker_proxy.in_front_of(broker_setting), shop.orders.name
        command = [sys.executable, "-u", "-c", opening + textwrap.dedent(code), *settings]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def test_messages_live_on_the_broker_and_run_by_priority(shop):
    shop.orders.transacted(batch=5)(shop.record)
    for priority in ("low", "normal", "high"):
        shop.orders.send_many([priority] * 50, priority=priority)
    assert shop.rows == 0
    assert {level: it.ready for level, it in shop.orders.stats().by_priority.items()} == {
        10: 50,
        0: 50,
        -10: 50,
    }
    assert shop.app.drain().handled == 150
    assert shop.sales == ["high"] * 50 + ["normal"] * 50 + ["low"] * 50
    assert shop.orders.stats().ready == 0


def test_groups_and_debounced_messages_stay_in_the_database_and_run(shop):
    shop.orders.transacted()(shop.record)
    with shop.app.group() as group:
        shop.orders.send("last", after=group, priority="high")
        shop.orders.send_many(["stale", "fresh"], group=group, debounce="key")
    assert shop.rows == 2
    shop.app.drain()
    assert shop.sales == ["fresh", "last"]


def test_a_crash_between_commit_and_settlement_doubles_nothing(
    shop, start_behind_proxy, broker_proxy
):
    shop.orders.send_many(range(20))
    worker = start_behind_proxy("""
        @orders.transacted()
        def record(message, tx):
            tx.execute("insert into sales (item) values (%s)", [str(message.body)])
            if message.body == 0:
                input("handling\\n")

        app.worker().run()
    """)
    assert worker.stdout.readline()
    broker_proxy.go_silent()
    print(file=worker.stdin, flush=True)
    wait_until(lambda: shop.sales)
    worker.kill()
    worker.wait()
    assert shop.sql("update ferryq_workers set expires_at = 0 returning id")
    wait_until(lambda: shop.orders.stats().ready == 20)
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == list(range(20))
    assert shop.orders.stats().ready == 0


@on_rabbitmq
def test_a_message_that_kills_the_process_dies_alone(shop, python):
    code = f"""
        import os, ferryq
        app = ferryq.App()

        @app.queue({shop.orders.name!r}, attempts=1, lease=1).transacted()
        def record(message, tx):
            tx.execute("insert into sales (item) values (%s)", [str(message.body)])
            if message.body == 4:
                os.kill(os.getpid(), 9)

        app.drain()
    """
    shop.orders.send_many(range(10))
    deaths = 0
    while python("-c", textwrap.dedent(code)).returncode and deaths < 6:
        deaths += 1
        shop.sql("update ferryq_workers set expires_at = 0")
    assert deaths == 3
    assert sorted(shop.sales) == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    [letter] = shop.orders.dead_letters()
    assert (letter.body, letter.attempt) == (4, 1)


@on_rabbitmq
def test_a_send_that_was_published_again_is_handled_once(shop, broker):
    shop.orders.transacted()(shop.record)
    once, layout = envelope("once"), QueueLayout(shop.orders.name)
    for again in ([once, once], [once, envelope("new")]):
        broker.publish(layout, again)
        shop.app.drain()
    assert shop.sales == ["once", "new"]
    assert shop.orders.stats().ready == 0


@on_rabbitmq
def test_a_batch_keeps_no_receipt_for_what_it_did_not_handle(shop):
    @shop.orders.transacted()
    def record_and_stop(message, tx):
        shop.record(message, tx)
        if message.body == 2:
            worker.stop()
            time.sleep(0.01)  # A batch looks around only now and then.

    shop.orders.send_many(range(10))
    worker = shop.app.worker()
    worker.run()
    assert shop.sales == [0, 1, 2]
    wait_until(lambda: shop.orders.stats().ready == 7)
    shop.app.drain()
    assert shop.sales == list(range(10))


@on_rabbitmq
def test_receipts_are_kept_for_their_window(shop):
    shop.app.queue(shop.orders.name, receipt_window="2h").transacted()(shop.record)
    shop.orders.send(1)
    for hours, kept in [(0, 1), (1.9, 1), (2.1, 0)]:
        shop.app.store.database.skew.seconds = hours * 3600
        shop.app.drain()
        assert shop.sql("select count(*) from ferryq_receipts") == [(kept,)]
    with pytest.raises(ferryq.ConfigError, match="receipt_window must be an hour or more"):
        shop.app.queue("other", receipt_window=60)


@on_rabbitmq
def test_a_failed_message_retries_and_dies_in_the_database(shop):
    attempts = []

    @shop.app.queue(shop.orders.name, attempts=2).transacted()
    def fail_twice(message, tx):
        shop.record(message, tx)
        if message.body == "bad" and len(attempts) < 2:
            attempts.append((message.id, message.attempt, message.priority))
            raise ValueError

    id = shop.orders.send("bad", priority=7)
    shop.orders.send("good")
    shop.app.drain()
    assert attempts == [(id, 1, 7), (id, 2, 7)]
    assert (shop.orders.stats().ready, shop.orders.find(id).state) == (0, "dead")
    assert shop.orders.retry_dead() == 1
    shop.app.drain()
    assert shop.sales == ["good", "bad"]


@on_rabbitmq
def test_sends_commit_or_roll_back_with_their_transaction(shop):
    @shop.orders.transacted()
    def follow_up(message, tx):
        shop.record(message, tx)
        if message.body == "first":
            shop.orders.send(f"after attempt {message.attempt}")
            assert message.attempt == 2

    def failing():
        yield "half"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        shop.orders.send_many(failing())
    with suppress(ZeroDivisionError), shop.app.transaction() as tx:
        shop.orders.send("undone", tx=tx)
        raise ZeroDivisionError
    with shop.app.transaction() as tx:
        shop.orders.send("first", tx=tx)
    assert shop.rows == 0
    shop.app.drain()
    assert shop.sales == ["first", "after attempt 2"]


@on_rabbitmq
def test_the_outbox_outlasts_a_broker_that_cannot_take_it(shop, broker, caplog):
    broker.delete(QueueLayout(shop.orders.name))
    assert shop.orders.send_many(range(3)).sent == 3
    assert "ferryq provision" in caplog.text
    assert (shop.rows, shop.orders.stats().ready) == (3, 3)
    shop.app.provision()
    shop.app.store.database.skew.seconds += outbox.LEASE
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert (shop.sales, shop.rows) == ([0, 1, 2], 0)


@on_rabbitmq
def test_a_commit_does_not_wait_for_a_broker_that_is_down(shop, postgres_url, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cut_off = ferryq.App(postgres_url, broker=f"amqp://127.0.0.1:{deaf.getsockname()[1]}")
        with closing(cut_off), cut_off.transaction():
            cut_off.queue(shop.orders.name).send("tea")
    assert "wait in the outbox" in caplog.text
    shop.app.store.database.skew.seconds += outbox.LEASE
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert (shop.sales, shop.rows) == (["tea"], 0)


@on_rabbitmq
def test_stats_list_a_queue_that_only_the_outbox_knows(shop, python):
    shop.app.queue("unprovisioned").send_many(range(3))
    shown = python("-m", "ferryq", "stats", "--json").stdout
    assert json.loads(shown)["unprovisioned"]["ready"] == 3


@on_rabbitmq
def test_a_drain_relays_all_that_its_handlers_sent(shop):
    many = 2 * outbox.STEP + 1  # A worker that stops finishes one step, and takes one more.
    mail = shop.app.queue(f"{shop.orders.name}-mail")
    shop.app.provision()
    shop.orders.transacted()(lambda message, tx: mail.send_many(range(many)).sent)
    shop.orders.send(1)
    shop.app.drain()
    assert (shop.rows, mail.stats().ready) == (0, many)


@on_rabbitmq
def test_a_relay_that_dies_after_publishing_doubles_nothing(shop, start_behind_proxy, broker_proxy):
    published = broker_proxy.hold_at(b'"last"', delivered=True)
    sender = start_behind_proxy("orders.send_many([0, 1, 'last']); input()")
    with published:
        wait_until(lambda: shop.orders.stats().ready == 6)
        sender.kill()
        sender.wait()
    shop.app.store.database.skew.seconds += outbox.LEASE
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert (shop.sales, shop.rows) == ([0, 1, "last"], 0)


def test_other_producers_messages_are_handled_as_they_are(shop, send_as_other_producer):
    shop.app.queue(shop.orders.name, priority_rules={"vip = TRUE": 50})
    send_as_other_producer("plain text")
    send_as_other_producer('{"item": "tea"}', "order-1", {"Priority": "High"})
    send_as_other_producer("3", None, {"vip": True})
    seen = {}
    shop.orders.handler()(lambda message: seen.update({message.priority: message.body}))
    shop.app.drain()
    assert seen == {0: "plain text", 10: {"item": "tea"}, 50: 3}


@on_rabbitmq
def test_another_producers_long_integer_stays_a_number(shop, send_as_other_producer):
    shop.app.queue(shop.orders.name, priority_rules={"amount > 100": 50})
    send_as_other_producer("1", None, {"amount": 2**40})
    seen = []
    shop.orders.handler()(lambda message: seen.append((message.priority, message.properties)))
    shop.app.drain()
    assert seen == [(50, {"amount": 2**40})]


@on_rabbitmq
def test_a_label_that_the_database_cannot_store_blocks_nothing(shop, send_as_other_producer):
    @shop.orders.handler()
    def refuse(message):
        raise ferryq.Reject

    send_as_other_producer("1", "a\0b")
    send_as_other_producer("2", "stamped", {"ferryq": envelope(2, priority=10**6).stamp()})
    shop.app.drain()
    assert {letter.id for letter in shop.orders.dead_letters()} == {"a\ufffdb", "stamped"}


@on_rabbitmq
def test_a_dedicated_pool_leaves_other_levels_on_the_broker(shop):
    shop.app.queue(shop.orders.name, levels={"urgent": 50, "normal": 0})
    assert shop.app.provision() == [f"{shop.orders.name}.urgent", shop.orders.name]
    shop.app.pool("fast", queues=[shop.orders], priorities=range(60, 101))
    shop.orders.transacted()(shop.record)
    for priority in (10, 50, 70):
        shop.orders.send(priority, priority=priority)
    with shop.app.worker(["fast"]):
        wait_until(lambda: shop.sales == [70] and shop.rows == 1)
    shop.app.drain()
    assert shop.sales == [70, 50, 10]


@on_rabbitmq
def test_a_paused_queue_is_given_back_and_resumes_in_order(shop, broker):
    @shop.orders.transacted(batch=1)
    def pause_at_three(message, tx):
        shop.record(message, tx)
        if message.body == 3:
            shop.orders.pause()
        time.sleep(0.02 * (3 <= message.body < 10))

    def on_the_broker():
        return sum(broker.depth(QueueLayout(shop.orders.name)).values())

    shop.orders.send_many(range(100))
    with shop.app.worker():
        wait_until(lambda: shop.sales and on_the_broker() + len(shop.sales) == 100)
        assert len(shop.sales) < 100
        shop.orders.resume()
        wait_until(lambda: len(shop.sales) == 100)
    assert shop.sales == list(range(100))


def test_stats_count_what_workers_hold(shop):
    shop.orders.send_many(range(30))
    done = []
    shop.orders.handler()(lambda message: wait_until(lambda: done))
    with shop.app.worker(concurrency=2):
        wait_until(lambda: ((it := shop.orders.stats()).ready, it.running) == (28, 2))
        done.append(True)
        wait_until(lambda: not shop.orders.stats().by_priority)


def test_a_broker_refuses_just_what_it_is_listed_as_lacking(broker, broker_kind):
    assert set(broker.unsupported) == LACKS[broker_kind]


@pytest.mark.parametrize("broker_kind", ["servicebus"])
def test_receipts_are_swept_on_either_database(database, broker_setting, scratch_name, sql):
    with closing(PatientApp(database, broker=broker_setting)) as app:
        orders = app.queue(scratch_name)
        orders.transacted()(lambda message, tx: None)
        app.provision()
        orders.send_many(range(3))
        app.drain()
        assert sql("select count(*) from ferryq_receipts") == [(3,)]
        app.store.database.skew.seconds += 8 * 24 * 3600
        with app.worker():
            wait_until(lambda: sql("select count(*) from ferryq_receipts") == [(0,)])


@on_rabbitmq
def test_a_worker_refuses_a_limit_by_name(shop):
    shop.app.queue(shop.orders.name, max_running=2).handler()(print)
    with pytest.raises(ferryq.ConfigError, match="RabbitMQ cannot support max_running"):
        shop.app.drain()


@on_rabbitmq
def test_what_a_broker_cannot_do_is_refused_by_name(shop):
    calls = {
        "cancel": lambda: shop.orders.cancel("id"),
        "reprioritize": lambda: shop.orders.reprioritize("id", 1),
        "find": lambda: shop.orders.find("id"),
        "peek": shop.orders.peek,
        "order_key": lambda: shop.orders.send(1, order_key="key"),
        "tenant": lambda: shop.orders.send_many([1, ferryq.Outgoing(2, tenant="acme")]),
    }
    for feature, call in calls.items():
        with pytest.raises(ferryq.ConfigError, match=f"RabbitMQ cannot support {feature}"):
            call()
    assert shop.orders.stats().ready == 0
    news = shop.app.topic(f"{shop.orders.name}-news")
    news.subscription("all", priority_rules={"vip = TRUE": 50}).handler()(print)
    with pytest.raises(ferryq.ConfigError, match="cannot support priority_rules on a sub"):
        shop.app.drain()


@on_rabbitmq
def test_a_worker_does_not_start_without_its_entities(open_app, scratch_name):
    app = open_app()
    app.queue(scratch_name).handler()(print)
    with pytest.raises(ferryq.StorageError, match="ferryq provision"), app.worker():
        pass


@on_rabbitmq
def test_the_commands_provision_send_and_count(shop, python, tmp_path, broker):
    name = shop.orders.name
    broker.delete(QueueLayout(name))
    (tmp_path / "shop.py").write_text(f"import ferryq\napp = ferryq.App()\napp.queue({name!r})")
    provision = ("-m", "ferryq", "provision", "shop:app")
    assert f"{name}.high is ready" in python(*provision).stdout
    sent = python("-m", "ferryq", "send", name, "-", input='{"n": 1}\n{"n": 2}\n')
    assert sent.returncode == 0, sent.stderr
    assert json.loads(python(*provision, "--json").stdout) == [f"{name}.high", name, f"{name}.low"]
    assert (shop.orders.stats().ready, shop.rows) == (2, 0)


@on_rabbitmq
def test_a_worker_finishes_what_was_sent_before_the_move(shop, postgres_url):
    before = ferryq.App(postgres_url)
    before.queue(shop.orders.name).send("old", order_key="key")
    with pytest.raises(ferryq.ConfigError, match="no broker is set"):
        before.provision()
    before.close()
    shop.orders.send("new", priority="low")
    shop.orders.transacted()(shop.record)
    shop.app.drain()
    assert shop.sales == ["old", "new"]


@on_rabbitmq
def test_the_wait_of_messages_that_a_stuck_worker_holds_is_seen(shop):
    released = threading.Event()
    shop.orders.handler()(lambda message: released.wait(60))
    shop.orders.send_many(range(5))
    with shop.app.worker(concurrency=1):
        try:
            wait_until(lambda: (shop.orders.stats().oldest_age or 0) >= 1)
        finally:
            released.set()


@on_rabbitmq
def test_the_commands_log_has_none_of_pikas_errors_about_connecting(python, broker_setting):
    code = """
        import sys, ferryq
        from ferryq.brokers import layout, open_broker
        from ferryq.cli import logs
        logs.configure(None)
        for url in sys.argv[1:]:
            try:
                open_broker(url, retry_seconds=0).depth(layout.QueueLayout("a"))
            except ferryq.StorageError as error:
                print(error)
    """
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = f"amqp://127.0.0.1:{deaf.getsockname()[1]}"
        done = python("-c", textwrap.dedent(code), down, broker_setting.replace(PASSWORD, "wrong"))
    assert "cannot connect" in done.stdout
    assert "refused the login" in done.stdout
    assert done.stderr == ""


def test_the_send_command_refuses_a_queue_that_the_broker_lacks(shop, python):
    sent = python("-m", "ferryq", "send", f"{shop.orders.name}s", input='{"n": 1}\n')
    assert (sent.returncode, shop.rows) == (1, 0)
    assert "ferryq provision" in sent.stderr
