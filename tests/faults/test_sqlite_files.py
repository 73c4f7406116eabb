"""A SQLite file that is deleted, replaced, only looked at, or opened by too old a SQLite."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import ferryq
from ferryq.cli.common import open_app
from tests.support.waiting import wait_until


@pytest.fixture
def database(sqlite_path):
    return sqlite_path


def delete(database, suffixes=("", "-wal", "-shm")):
    for suffix in suffixes:
        Path(database + suffix).unlink(missing_ok=True)


def replace(database):
    delete(database)
    with closing(ferryq.App(database)) as other:
        other.queue("orders").send("new")


@pytest.mark.parametrize(
    "lose",
    [delete, replace, lambda path: delete(path, [""]), lambda path: delete(path, ["-wal"])],
    ids=["deleted", "replaced", "file alone", "log alone"],
)
def test_a_send_to_a_lost_file_is_refused_for_good(app, database, lose):
    orders = app.queue("orders")
    orders.send("before")
    lose(database)
    for use in (lambda: orders.send("after"), lambda: orders.send_many(["after"]), orders.stats):
        with pytest.raises(ferryq.StorageError, match="deleted or replaced") as refusal:
            use()
        assert not isinstance(refusal.value, ferryq.Unavailable)


def test_a_file_that_is_lost_during_a_transaction_fails_its_commit(app, database):
    with pytest.raises(ferryq.StorageError, match="deleted or replaced"), app.transaction():
        delete(database)


def test_a_send_on_the_callers_connection_to_a_lost_file_is_refused(app, database):
    app.queue("orders").send("before")
    with closing(sqlite3.connect(database)) as own:
        app.queue("orders").send("before", tx=own)
        own.commit()
        delete(database)
        with pytest.raises(ferryq.StorageError, match="deleted or replaced"):
            app.queue("orders").send("after", tx=own)


def test_a_worker_stops_when_its_file_is_replaced(app, database):
    app.queue("orders").handler()(lambda message: replace(database))
    app.queue("orders").send("tea")
    with pytest.raises(ferryq.StorageError, match="deleted or replaced"):
        app.worker().run()


def test_closing_a_lost_file_does_not_harm_its_successor(app, database):
    app.queue("orders").send("old")
    delete(database)
    with closing(ferryq.App(database)) as successor:
        successor.queue("orders").send("first")
        app.close()
        successor.queue("orders").send("second")
    assert [letter.body for letter in app.queue("orders").peek()] == ["first", "second"]


def test_deleting_the_file_after_closing_starts_afresh(app, database):
    app.queue("orders").send("old")
    app.close()
    delete(database, [""])
    app.queue("orders").send("new")
    assert [letter.body for letter in app.queue("orders").peek()] == ["new"]


def contents(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("exists", [False, True], ids=["absent", "foreign"])
def test_looking_leaves_no_trace(database, sql, tmp_path, exists):
    if exists:
        sql("create table sales (item)")
    before = contents(tmp_path)
    with pytest.raises(ferryq.StorageError, match="`ferryq migrate`"):
        open_app(ferryq.App(database)).queue("orders").stats()
    assert contents(tmp_path) == before


def test_looking_at_a_backup_leaves_it_as_it_is(database, sql, tmp_path):
    with closing(ferryq.App(database)) as app:
        app.queue("orders").send("tea")
    sql("pragma journal_mode = delete")
    shutil.rmtree(f"{database}-ferryq")
    before = contents(tmp_path)
    with closing(open_app(ferryq.App(database))) as app:
        assert app.queue("orders").stats().ready == 1
    assert contents(tmp_path) == before


def test_too_old_a_sqlite_is_refused_before_a_file_is_made(app, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ferryq.StorageError, match=r"needs SQLite 3\.35 or later"):
        app.queue("orders").send("tea")
    assert contents(tmp_path) == {}


def test_a_file_in_place_of_the_directory_is_no_outage(app, database):
    Path(f"{database}-ferryq").touch()
    with pytest.raises(ferryq.StorageError, match="cannot use") as refusal:
        app.queue("orders").send("tea")
    assert not isinstance(refusal.value, ferryq.Unavailable)


def test_a_path_may_hold_the_characters_of_a_url(tmp_path):
    path = tmp_path / "50% off? #1 é.db"
    with closing(ferryq.App(path)) as app:
        app.queue("orders").send("tea")
    assert path.stat().st_size


@pytest.mark.parametrize("recreated", [False, True])
def test_a_log_that_is_deleted_from_a_folder_long_unchanged_is_noticed(app, database, recreated):
    orders, log = app.queue("orders"), Path(f"{database}-wal")
    orders.send("first")
    wait_until(lambda: time.time() - log.parent.stat().st_ctime > 0.1)
    orders.send("second")
    log.unlink()
    if recreated:
        log.touch()
    with pytest.raises(ferryq.StorageError, match="deleted or replaced"):
        orders.send("lost")
