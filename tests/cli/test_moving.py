"""`ferryq export` and `ferryq import`."""

import codecs
import gzip
import io
import json
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

import ferryq
from ferryq.cli.moving import export, import_
from ferryq.cli.records.exports import read_export
from tests.support.databases import execute

DAY = 86400
STATES = ("ready", "delayed", "dead")


@pytest.fixture
def app_on():
    with ExitStack() as stack:
        yield lambda database: stack.enter_context(closing(ferryq.App(database)))


@pytest.fixture
def old(app_on, tmp_path):
    return app_on(str(tmp_path / "old.db"))


def on_its_database(app):
    """Gives an app that declares nothing, as a command's does."""
    return ferryq.App(app.store.database.location)


@pytest.fixture
def exported(tmp_path):
    """Exports an app's queues, and gives the file."""

    def run(app, *queues):
        path = tmp_path / f"export-{len(list(tmp_path.iterdir()))}.jsonl"
        export(on_its_database(app), list(queues), str(path))
        return path

    return run


def load(path, app, **options):
    import_(on_its_database(app), str(path), **options)


def fill(app):
    orders = app.queue("orders", attempts=3, retry_delay="1h")

    @orders.handler()
    def handle(message):
        if message.body == "dead":
            raise ferryq.Reject("item 7 is out of stock")
        if message.body == "retrying":
            message.checkpoint({"step": 2})
            raise RuntimeError("the bank is closed")
        return "a result"

    orders.send_many(["dead", "retrying"])
    orders.request("handled", id="handled")
    app.drain()
    orders.send("reminder", delay="30d", ttl="40d", id="reminder")
    orders.send({"é": [None, 2**63]}, priority="high", kind="rush", tenant="north")
    orders.send(None, properties={"tier": 1})
    orders.send(b"\0raw\n\xff")
    with orders.session("basket") as basket:
        basket.send("first", id="in a session")
        basket.send("second")
    orders.schedule("sync", "0 3 * * *", b"\xff", tz="Europe/Stockholm", priority="low")
    orders.pause("low")


def contents(queue):
    letters = [replace(it, key="") for state in STATES for it in queue.peek(None, state=state)]
    return letters, queue.dead_causes(), queue.schedules(), queue.stats().paused


def test_a_queue_moves_to_postgres_and_back_whole(old, exported, app_on, postgres_url, tmp_path):
    fill(old)
    server, back = app_on(postgres_url), app_on(str(tmp_path / "back.db"))
    load(exported(old), server)
    load(exported(server), back)

    assert len(contents(old.queue("orders"))[0]) == 8
    for moved in (server.queue("orders"), back.queue("orders")):
        assert contents(moved) == contents(old.queue("orders"))
        assert moved.find("in a session").body == "first"
        assert moved.job("handled").result(timeout=0) == "a result"
        assert moved.send("again", id="handled").duplicate


def test_moved_messages_run_when_and_in_the_order_that_they_would_have(old, exported, app):
    orders = old.queue("orders")
    orders.send_many(["first", "second"], order_key="account")
    orders.send("reminder", delay="30d")
    orders.send("stale", debounce="index", delay="1d")
    orders.schedule("weekly", "7d", "tick")
    old.queue("other").send("stays behind")
    load(exported(old, "orders"), app)
    assert app.queue("other").peek() == []

    seen = []
    app.queue("orders").handler()(lambda message: seen.append(message.body))
    app.queue("orders").send("fresh", debounce="index", delay="1d")
    for days in (0, 2, 8, 31):
        app.store.database.skew.seconds = days * DAY
        app.drain()
    assert seen[:4] == ["first", "second", "fresh", "tick"]
    assert sorted(seen[4:]) == ["reminder", "tick"]


def test_a_group_moves_with_its_counts_or_not_at_all(old, exported, app):
    photos, albums = old.queue("photos"), old.queue("albums")
    photos.handler()(lambda message: None)
    with old.group() as group:
        photos.send("done before the move", group=group)
        photos.send("left", group=group, delay="1d")
        albums.send("finish", after=group)
    old.drain()
    with pytest.raises(ferryq.ConfigError, match="members in other queues"):
        exported(old, "albums")
    load(exported(old, "albums", "photos"), app)

    seen = []
    app.queue("photos").handler()(lambda message: None)
    app.queue("albums").handler()(lambda message: seen.append(message.after.done))
    app.drain()
    assert seen == []
    app.store.database.skew.seconds = 2 * DAY
    app.drain()
    assert seen == [2]


def test_a_topic_moves_with_its_subscriptions(old, exported, app):
    news = old.topic("news")
    news.subscription("europe", filter="region = 'eu'")
    news.send_many([ferryq.Outgoing("old", properties={"region": "eu"}), "unmatched"])
    load(exported(old, "news"), app)
    app.topic("news").send("new", properties={"region": "eu"})
    assert [letter.body for letter in app.queue("news/europe").peek()] == ["old", "new"]
    assert [letter.body for letter in app.topic("news").dead_letters()] == ["unmatched"]


def test_nothing_is_imported_twice_unasked(old, exported, app):
    old.queue("orders").send_many(range(3))
    load(path := exported(old), app)
    with pytest.raises(ferryq.ConfigError, match="--again"):
        load(path, app)
    old.queue("orders").send(3)
    load(exported(old), app)
    load(path, app, again=True)
    load(exported(old), old)
    for each in (app, old):
        assert [letter.body for letter in each.queue("orders").peek()] == [0, 1, 2, 3]


def test_an_export_that_is_cut_short_imports_nothing(old, exported, app):
    old.queue("orders").send_many(range(2500))
    path = exported(old)
    whole = path.read_text()
    path.write_text(whole[: whole.rindex("{")])
    with pytest.raises(ferryq.InvalidMessage, match="cut short"):
        load(path, app)
    assert app.queue("orders").stats().ready == 0
    path.write_text(whole)
    load(path, app)
    assert [letter.body for letter in app.queue("orders").browse()] == list(range(2500))


@pytest.fixture
def sample(old, exported):
    old.queue("orders").send("é", delay="1h")
    old.queue("orders").schedule("sync", "1h", None)
    return exported(old).read_text("utf-8")


def read(data):
    return list(read_export(io.BytesIO(data), "orders.jsonl")[1])


def test_an_export_survives_editors_shells_and_compression(sample):
    for data in [
        codecs.BOM_UTF8 + sample.replace("\n", "\r\n\r\n").encode(),
        sample.encode("utf-16"),
        gzip.compress(sample.strip().encode()),
    ]:
        assert read(data) == read(sample.encode()) != []


@pytest.mark.parametrize(
    ("old_text", "new_text", "problem"),
    [
        ('"ferryq export"', '"orders"', "use `ferryq send`"),
        ('"version":1', '"version":2', "upgrade Ferryq"),
        ('"priority":0', '"priority":101', "line 2: .*priority"),
        ('Z"', '"', "line 2: .*timezone"),
        ('"body":"é",', "", "line 2: .*body"),
        ('"delayed"', '"blocked"', "line 2: .*order_key"),
        ('"1h"', '"hourly"', "line 3: .*cron line"),
        ('{"type":"end"}', '{"type":"end"}\n{}', "line 5: .*one at a time"),
    ],
)
def test_a_damaged_export_is_refused_by_its_line(sample, old_text, new_text, problem):
    with pytest.raises(ferryq.InvalidMessage, match=problem):
        read(sample.replace(old_text, new_text).encode())


def test_an_export_overwrites_no_file(old):
    old.queue("orders").send(1)
    path = old.store.database.location
    with pytest.raises(ferryq.ConfigError, match="exists"):
        export(old, None, path)


def test_a_broker_is_refused_by_name(old):
    with pytest.raises(ferryq.ConfigError, match=r"export works only .* a broker is set"):
        export(ferryq.App(old.store.database.location, broker="amqp://127.0.0.1:1"))


def test_the_commands_work_through_a_pipe(cli, old):
    old.queue("orders").send_many([1, 2])
    text = cli("export", "-d", old.store.database.location)
    counts = json.loads(cli("import", "-d", "new.db", "--json", input=text))
    assert counts == {"messages": 2, "dead": 0, "schedules": 0, "skipped": 0}


def test_a_member_that_ended_uncounted_does_not_keep_a_database_from_moving(old, exported, app):
    with old.group() as group:
        old.queue("photos").send("handled by a worker that knows no groups", group=group)
        old.queue("albums").send("finish", after=group)
    execute(old.store.database.location, "delete from ferryq_messages where queue = 'photos'")
    load(exported(old), app)
    app.queue("albums").handler()(lambda message: None)
    assert app.drain().handled == 1
