"""Any text is data, any setting is taken or refused, and a wrong database gets one clear line."""

import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ferryq
from ferryq.model import settings as config
from tests.support import databases, processes
from tests.support.servers import LOOPBACK, free_port

AWKWARD_TEXTS = [
    "'; drop table ferryq_messages; --",
    '"quoted" \\ back\\slash',
    "%s %(name)s %% ? :name $1 {0} {",
    "ferryq_messages in :seqs for update",
    "NULL",
    "{a,b}",
    "../../etc",
    " padded ",
    "line\nbreak\r\t\x1b[2J\x7f",
    "\N{ZERO WIDTH NO-BREAK SPACE}\N{RIGHT-TO-LEFT OVERRIDE}e\N{COMBINING ACUTE ACCENT}",
    "007",
    "1e3",
    "00000000000000-1",
    "".join(chr(0x1F300 + 37 * n % 700) for n in range(200)),
]


def check_text_is_data(database, text):
    with closing(ferryq.App(database)) as app:
        queue, seen = app.queue(text, attempts=1), []

        @queue.transacted(kind=text)
        def handle(message, tx):
            seen.append(message)
            raise ferryq.Reject(text)

        names = dict.fromkeys(("id", "kind", "tenant", "order_key"), text)
        queue.send(text, properties={text: text}, **names)
        assert queue.reprioritize(text, 1)
        assert queue.stats().ready == 1
        app.drain()

        [message], [letter] = seen, queue.dead_letters()
        for each in (message, letter):
            assert {name: getattr(each, name) for name in names} == names
            assert (each.body, each.properties) == (text, {text: text})
        assert letter.reason == text
        assert queue.retry_dead([text]) == 1
        assert queue.cancel(text)


@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=range(len(AWKWARD_TEXTS)))
def test_awkward_text_is_data_in_every_name(sqlite_path, text):
    check_text_is_data(sqlite_path, text)


def test_awkward_text_is_data_on_postgres(postgres_url):
    for text in AWKWARD_TEXTS:
        check_text_is_data(postgres_url, text)


def test_any_text_is_matched_as_a_filter_value(app):
    topic = app.topic("news")
    texts, subscriptions = [*AWKWARD_TEXTS, "", "\0"], []
    for number, text in enumerate(texts):
        literal = text.replace("'", "''")
        for form, filter in {"sql": f"word = '{literal}'", "exact": {"word": text}}.items():
            subscriptions.append((text, topic.subscription(f"{form} {number}", filter=filter)))
    for text in texts:
        topic.send(text, properties={"word": text})
    for text, subscription in subscriptions:
        assert [letter.body for letter in subscription.peek()] == [text]


@pytest.mark.parametrize("text", ["", "nul\0", "lone \ud800"], ids=["empty", "NUL", "surrogate"])
@pytest.mark.parametrize("option", ["id", "kind", "tenant", "order_key"])
def test_a_name_that_a_database_cannot_store_is_refused(sqlite_path, option, text):
    with pytest.raises(ferryq.InvalidMessage, match=option):
        ferryq.App(sqlite_path).queue("jobs").send(1, **{option: text})


# Settings

WORDS = ["auto", "high", "10s", "0/s", "5/0s", "1:0", "2:8", "a = 1", "²", "٣", "9" * 5000, "jobs"]
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=2),
    st.sampled_from([*WORDS, 10**400, timedelta.max, timedelta.min, "\ud800"]),
)
values = st.one_of(
    scalars, st.lists(scalars, max_size=3), st.dictionaries(scalars, scalars, max_size=2)
)
DECLARE = {
    **dict.fromkeys(config.QUEUE, lambda app, options: app.queue("jobs", **options)),
    **dict.fromkeys(
        config.HANDLER, lambda app, options: app.queue("jobs").transacted("kind", **options)
    ),
    **dict.fromkeys(
        config.POOL, lambda app, options: app.pool("pool", **{"queues": ["jobs"], **options})
    ),
    "filter": lambda app, options: app.topic("news").subscription("all", **options),
    "grace": lambda app, options: app.worker(**options),
}


def assert_one_line(error):
    assert "\n" not in str(error)
    assert len(str(error)) < 500


@settings(max_examples=600, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(DECLARE)), values)
@example("hours", "9" * 5000)
def test_any_setting_is_taken_or_refused_in_one_line(sqlite_path, name, value):
    app = ferryq.App(sqlite_path)
    app.queue("jobs").handler()(lambda message: None)
    try:
        DECLARE[name](app, {name: value})
        app.worker()
    except ferryq.ConfigError as error:
        assert_one_line(error)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(ferryq.model.outgoing.SendOptions.__annotations__)), values)
def test_any_send_option_is_taken_or_refused_in_one_line(app, name, value):
    try:
        app.queue("jobs").send(1, **{name: value})
    except ferryq.InvalidMessage as error:
        assert_one_line(error)


SETTINGS_FILE = b"""\
[worker]
concurrency = "2:8"
[queues.jobs]
batch = 50
rate = "100/s"
targets = {high = "250ms"}
priority_rules = {"tier = 'gold'" = "high"}
[pools.night]
queues = ["jobs"]
priorities = ["low", 5]
hours = "22:00-06:00"
"""


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(SETTINGS_FILE)), st.integers(0, 8), st.binary(max_size=3))
def test_a_damaged_settings_file_works_or_is_refused_in_one_line(tmp_path, at, removed, inserted):
    file = tmp_path / "ferryq.toml"
    file.write_bytes(SETTINGS_FILE[:at] + inserted + SETTINGS_FILE[at + removed :])
    app = ferryq.App(tmp_path / "queue.db", config=file)
    app.queue("jobs").transacted()(lambda message, tx: None)
    try:
        app.worker()
    except ferryq.ConfigError as error:
        assert_one_line(error)


# Databases that cannot be used


def refusal(database, complaint):
    with pytest.raises(ferryq.FerryqError, match=complaint) as raised:
        ferryq.App(database).queue("jobs").send(1)
    assert_one_line(raised.value)
    return raised.value


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("postgresql://shop:{secret}@{closed}/shop", "is unavailable.*refused"),
        ("postgresql://{closed}/shop?password={secret}", "is unavailable"),
        ("postgresql://postgres:{secret}@{open}/absent", "does not exist"),
        ("postgresql://stranger:{secret}@{open}/postgres", "does not exist"),
        ("postgresql://shop:{secret}@{closed}/shop?sslmod=require", "URL is not valid"),
        ("postgresql://shop:{secret}@{closed}/shop?connect_timeout=soon", "timeout|not valid"),
        ("postgresql://shop:x@{secret}@{closed}/shop", "percent-encode"),
        ("postgresql://shop:x/{secret}@{closed}/shop", "percent-encode"),
        ("postgresql://shop:%zz{secret}@{closed}/shop", "percent-encode"),
        ("postgresql:/shop:{secret}@{closed}/shop", "postgresql:// URL"),
        ("postgresql//shop:{secret}@{closed}/shop", "postgresql:// URL"),
        ("mysql://shop:{secret}@{closed}/shop", "not a 'mysql' URL"),
        ("host=127.0.0.1 password={secret}", "postgresql:// URL"),
        ("password={secret} host=127.0.0.1", "postgresql:// URL"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(
    postgres, tmp_path, monkeypatch, url, complaint
):
    monkeypatch.chdir(tmp_path)
    secret = os.urandom(8).hex()
    hosts = {"open": f"{LOOPBACK}:{postgres.port}", "closed": f"{LOOPBACK}:{free_port()}"}
    error = refusal(url.format(secret=secret, **hosts), complaint)
    assert secret not in "".join(traceback.format_exception(error))


def test_a_missing_driver_names_what_to_install():
    code = "import sys; sys.modules['psycopg'] = None; import ferryq\n"
    code += "ferryq.App(sys.argv[1]).queue('jobs').send(1)"
    url = f"postgresql://{LOOPBACK}:{free_port()}/shop"
    failed = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True)
    error = failed.stderr.splitlines()[-1]
    assert error.startswith("ferryq.errors.")
    assert 'pip install "ferryq[postgres]"' in error


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    file = tmp_path / "orders.csv"
    file.write_text("item,amount\n" * 100)
    refusal(file, "not a SQLite database")
    assert file.read_text() == "item,amount\n" * 100
    assert list(tmp_path.iterdir()) == [file]


def test_a_directory_or_a_path_that_leads_nowhere_is_refused(tmp_path):
    refusal(tmp_path, "cannot be opened")
    refusal(tmp_path / "absent" / "queue.db", "cannot be opened")


def send_when_read_only(directory, directory_mode):
    path = Path(directory, "queue.db")
    with closing(ferryq.App(path)) as app:
        app.queue("jobs").send(1)
    path.chmod(0o444)
    path.parent.chmod(directory_mode)
    if os.geteuid() == 0:  # Permissions mean nothing to root.
        os.setuid(65534)
    refusal(path, "read-only|writable")


@pytest.mark.parametrize("directory_mode", [0o777, 0o555], ids=["file", "directory too"])
def test_a_read_only_file_is_refused(directory_mode):
    with tempfile.TemporaryDirectory() as directory:
        processes.call(send_when_read_only, directory, directory_mode)


def test_a_schema_from_a_newer_release_is_refused(app, database):
    app.queue("jobs").send(1)
    databases.execute(database, "update ferryq_meta set version = version + 1")
    refusal(database, "newer release.*upgrade Ferryq")
    assert databases.execute(database, "select count(*) from ferryq_messages") == [(1,)]
