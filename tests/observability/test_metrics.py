import sqlite3
from contextlib import closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ferryq
from ferryq import dashboard
from ferryq.integrations import prometheus
from tests.support.waiting import wait_until

NAME = 'a "b"\n\\c'


@pytest.fixture(params=["worker", "dashboard"])
def get(request, shop, serve):
    with prometheus.serve(shop, 0) as server:
        assert server.server_address[0] == "127.0.0.1"
        address = f"http://127.0.0.1:{server.port}"
        if request.param == "dashboard":
            address = serve(dashboard.create(shop, auth=dashboard.ALREADY_AUTHENTICATED))
        with httpx.Client(base_url=address, trust_env=False) as client:
            yield client.get


def samples(text):
    """Gives each value by its metric's name, and its labels' values in the order of their names."""
    return {
        (it.name.removeprefix("ferryq_"), *map(it.labels.get, sorted(it.labels))): it.value
        for family in text_string_to_metric_families(text)
        for it in family.samples
    }


def test_metrics(shop, get):
    orders = shop.queue(NAME, targets={"high": 500})
    orders.transacted(batch=10)(lambda message, tx: None)
    orders.send_many(range(30), priority="high")
    shop.drain()
    orders.send_many(range(4))

    found = samples(get("/metrics").text)

    assert found["messages", "0", NAME, "ready"] == found["backlog", NAME] == 4
    assert found["handled_per_second", "10", NAME] == 0.5
    assert found["target_seconds", "10", NAME] == 500
    assert found["target_attainment_ratio", "10", NAME] == 1
    assert [found["needs_attention", level, NAME] for level in ("10", "0")] == [0, 1]
    assert found["messages_per_commit", NAME] == 10
    assert found["attention_reason", "0", NAME, "no worker"] == 1
    assert found["workers",] == found["stale",] == 0


def test_counters_and_the_histogram_add_up_across_workers_and_days(app, advance):
    mail = app.queue("mail", attempts=2, retry_delay=0, targets={"normal": 500})
    mail.handler()(lambda message: 1 / message.body)
    mail.send_many([1, 1, 0])
    advance(1000)
    app.drain()
    advance(2 * 86400)
    mail.send_many([1, 0, 0])
    app.drain()

    found = samples(prometheus.scrape(app)[1].decode())

    counters = ("handled", "handled_late", "retries", "dead_letters")
    assert [found[f"{name}_total", "0", "mail"] for name in counters] == [3, 2, 3, 3]
    assert found["needs_attention", "0", "mail"] == 1
    assert found["wait_seconds_count", "0", "mail"] == 3
    assert 2000 <= found["wait_seconds_sum", "0", "mail"] < 2500
    buckets = {float(key[1]): n for key, n in found.items() if key[0] == "wait_seconds_bucket"}
    assert {n for edge, n in buckets.items() if 200 < edge < 1000} == {1}
    assert {n for edge, n in buckets.items() if edge > 1200} == {3}


def test_the_backlog_leaves_out_what_no_worker_could_start(shop, get):
    shop.queue("a/b").send_many(range(3))
    shop.queue("a/b").send(1, delay=999)
    shop.queue("c").send_many(range(2))
    shop.queue("c").send(1, priority="low")
    shop.queue("c").pause("low")

    assert get("/backlog").json() == {
        "backlog": 5,
        "queues": {"a/b": 3, "c": 2},
        "estimated": False,
    }
    assert get("/backlog", params={"queue": ["a/b", "new"]}).json()["backlog"] == 3
    assert get("/healthz").status_code == 200
    assert get("/other").status_code == 404


def test_the_probe_fails_while_a_write_lock_outlasts_any_send(shop, sqlite_path, get):
    shop.queue("mail").send(1)
    with closing(sqlite3.connect(sqlite_path)) as other:
        other.execute("begin immediate")
        for seconds, status in [(0, 200), (60, 200), (91, 503)]:
            shop.store.database.skew.seconds = seconds
            assert get("/healthz").status_code == status
    wait_until(lambda: get("/healthz").status_code == 200)


def test_a_taken_port_is_refused_in_one_line(shop):
    with (
        prometheus.serve(shop, 0) as first,
        pytest.raises(ferryq.ConfigError, match="another port"),
    ):
        prometheus.serve(shop, first.port)
