"""Groups: a message that follows one runs once, when all of its members have ended."""

import asyncio
import signal
from contextlib import suppress

import pytest

import ferryq
from tests.support.waiting import wait_until, wait_until_woken


@pytest.fixture
def albums(app):
    return app.queue("albums", retry_delay=0)


@pytest.fixture
def finished(albums):
    """The done, dead and cancelled that each message in `albums` was told of."""
    told = []

    @albums.handler()
    def finish(message):
        told.append((message.after.done, message.after.dead, message.after.cancelled))

    return told


def numbers(counts):
    return counts.pending, counts.done, counts.dead, counts.cancelled


@pytest.mark.parametrize("size", [0, 1, 300])
def test_a_follower_runs_once_after_every_member(app, orders, albums, form, note, seen, size):
    getattr(orders, form)()(note)
    albums.handler()(lambda message: seen.append(message.after.done))
    with app.group() as group:
        albums.send("first, and urgent", after=group, priority="high")
        orders.send_many(range(size), group=group, priority="low")
    assert (albums.stats().ready, albums.stats().delayed) == (0, 1)
    assert numbers(group.counts()) == (size, 0, 0, 0)

    app.drain()
    app.drain()

    assert seen == [*range(size), size]
    assert numbers(app.group(group.id).counts()) == (0, size, 0, 0)


@pytest.mark.needs("cancel")
def test_dead_expired_and_cancelled_members_are_counted(app, orders, albums, finished, advance):
    @orders.transacted()
    def handle(message, tx):
        if message.body == "rejected" or (message.body == "retried" and message.attempt == 1):
            raise ferryq.Reject("no") if message.body == "rejected" else ValueError

    with app.group() as group:
        orders.send_many(["fine", "rejected", "retried"], group=group)
        orders.send("expires", group=group, delay=100, ttl=200)
        last = orders.send("cancelled", group=group, delay=9999)
        albums.send(1, after=group)
    advance(300)
    app.drain()
    assert (finished, numbers(group.counts())) == ([], (1, 2, 2, 0))

    orders.purge_dead()
    orders.cancel(last)
    app.drain()
    assert finished == [(2, 2, 1)]


def test_a_group_holds_its_follower_for_a_dead_member_that_is_retried(
    app, orders, albums, finished, advance
):
    outcomes = [ferryq.Reject("no"), None, ferryq.Reject("no"), None]

    @orders.handler()
    def handle(message):
        if error := outcomes.pop(0):
            raise error

    with app.group() as group:
        orders.send_many([1, ferryq.Outgoing(2, delay=100)], group=group)
        albums.send(1, after=group)
    app.drain()
    orders.retry_dead()
    assert numbers(group.counts()) == (2, 0, 0, 0)
    advance(200)
    app.drain()
    assert finished == [(1, 1, 0)]

    orders.retry_dead()
    app.drain()
    assert (finished, numbers(group.counts())) == ([(1, 1, 0)], (0, 2, 0, 0))


def test_members_add_members(app, orders, albums, finished, form):
    def split(message, tx=None):
        if message.body:
            orders.send(message.body - 1, group=message.group)
            orders.send_many([message.body - 1], group=message.group)

    getattr(orders, form)()(split)
    with app.group() as group:
        orders.send(4, group=group)
        albums.send(1, after=group)
    app.drain(4)
    assert finished == [(31, 0, 0)]


def test_groups_chain(app, orders, note, seen):
    orders.transacted()(note)
    with app.group() as first, app.group() as second:
        orders.send("last", after=second)
        orders.send_many(["middle"] * 2, after=first, group=second)
        orders.send_many(["first"] * 2, group=first)
    app.drain()
    assert seen == ["first", "first", "middle", "middle", "last"]


def test_a_block_that_raises_sends_nothing(app, orders, albums):
    with suppress(KeyError), app.group() as group:
        orders.send(1, group=group)
        albums.send(1, after=group)
        raise KeyError
    assert (orders.stats().ready, albums.stats().delayed, group.counts().total) == (0, 0, 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_handlers_group_rolls_back_with_it(app, orders, albums, finished, note, seen, is_async):
    def fan_out(message, tx):
        with app.group() as group:
            photos.send_many(range(3), group=group)
            albums.send(1, after=group)
        assert message.attempt > 1

    async def fan_out_async(message, tx):
        with app.group() as group:
            await photos.asend_many(range(3), group=group)
            await albums.asend(1, after=group)
        assert message.attempt > 1

    photos = app.queue("photos")
    photos.handler()(note)
    orders.transacted()(fan_out_async if is_async else fan_out)
    orders.send(1)
    app.drain()
    assert (seen, finished) == ([0, 1, 2], [(3, 0, 0)])


def test_duplicates_are_not_members(app, orders, albums, finished, note):
    orders.handler()(note)
    with app.group() as group:
        orders.send(0, id="a", group=group)
        orders.send(0, id="a", group=group)
        orders.send_many((ferryq.Outgoing(n, id=str(n % 5)) for n in range(200)), group=group)
        albums.send(1, after=group)
    app.drain()
    assert finished == [(6, 0, 0)]


@pytest.mark.needs("topics", "session")
def test_each_copy_and_each_message_of_a_session_is_a_member(app, albums, finished, note):
    events = app.topic("events")
    for name in ("audit", "billing"):
        events.subscription(name, {"region": "eu"}).handler()(note)
    with app.group() as group:
        events.send(1, group=group, properties={"region": "eu"})
        events.send("unmatched", group=group)
        with events.session("cart", group=group, properties={"region": "eu"}) as cart:
            cart.send("tea")
            cart.send("cake")
        albums.send(1, after=group)
    app.drain()
    assert finished == [(6, 1, 0)]

    events.subscription("rest", "region is null")
    events.retry_dead()
    assert numbers(group.counts()) == (1, 6, 0, 0)
    events.unsubscribe("rest")
    assert numbers(group.counts()) == (0, 6, 0, 1)


def test_a_follower_that_expired_and_is_retried_still_waits(app, orders, albums, finished, advance):
    with app.group() as group:
        orders.send(1, group=group)
        albums.send(1, after=group, ttl=10)
    advance(20)
    app.drain()
    assert albums.retry_dead() == 1
    app.drain()
    assert finished == []

    orders.handler()(lambda message: None)
    app.drain()
    assert finished == [(1, 0, 0)]


def test_a_late_follower_keeps_its_delay(app, orders, albums, finished, note, advance):
    orders.handler()(note)
    orders.send(1, group="import 7")
    app.drain()
    albums.send(1, after="import 7", delay=1000)
    app.drain()
    assert finished == []
    advance(2000)
    app.drain()
    assert finished == [(1, 0, 0)]


def test_a_worker_is_woken_to_finish_a_group(app, another_app, orders, finished):
    other = another_app()
    other.queue("orders").handler()(lambda message: None)

    def exchange():
        finished.clear()
        with app.group() as group:
            orders.send_many(range(5), group=group)
            app.queue("albums").send(1, after=group)
        assert wait_until(lambda: finished) == [(5, 0, 0)]

    with app.worker(), other.worker():
        wait_until_woken(exchange, pollers=2)


def test_open_groups_are_listed_and_finished_ones_are_forgotten(app, orders, note, advance):
    orders.handler()(note)
    for id in ("older", "newer"):
        orders.send_many([1, ferryq.Outgoing(2, delay="30d")], group=id)
        advance(1)
    orders.send(1, group="finished")
    assert [it.id for it in app.open_groups()] == ["older", "newer", "finished"]
    app.drain()
    assert [(it.id, it.done, it.total) for it in app.open_groups(1)] == [("older", 1, 2)]

    advance(8 * 86400)
    app.drain()
    assert [app.group(id).counts().total for id in ("older", "finished")] == [2, 0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"group": "a", "after": "a"}, "wait for itself"),
        ({"after": "a", "debounce": "key"}, "not both"),
        ({"after": ["a", "b"]}, "after must be"),
    ],
)
def test_impossible_options_are_refused(orders, options, error):
    with pytest.raises(ferryq.InvalidMessage, match=error):
        orders.send(1, **options)


def test_a_group_finishes_once_through_killed_workers(app, orders, spawn, ledger, advance):
    code = """
        import os, signal

        @orders.transacted(batch=20)
        def handle(message, tx):
            if message.body == {}:
                os.kill(os.getpid(), signal.SIGKILL)

        @orders.transacted("finish")
        def finish(message, tx):
            tx.execute("insert into ledger (item) values ('undone')")
            os.kill(os.getpid(), signal.SIGKILL)

        app.store.database.skew.seconds += {}
        app.worker().run()
    """
    with app.group() as group:
        orders.send_many(range(200), group=group)
        orders.send(1, after=group, kind="finish")
    for lethal, seconds_later in ((110, 0), (None, 1000)):
        assert spawn(code.format(lethal, seconds_later)).wait(120) == -signal.SIGKILL

    orders.transacted("finish")(lambda message, tx: ledger.write(tx, message.after.done))
    advance(2000)
    with app.worker():
        wait_until(lambda: ledger.items)
    assert (ledger.numbers, numbers(group.counts())) == ([200], (0, 200, 0, 0))


def test_async_blocks_commit_whole_and_hold_no_lock(app, orders, albums, finished, note, seen):
    orders.handler()(note)

    async def upload(count, all_inside):
        async with app.group() as photos, app.group() as covers:
            await albums.asend("album", after=photos)
            await all_inside.wait()
            await orders.asend_many([count] * count, group=photos)
            await orders.asend(count, group=covers)
            assert (await photos.acounts()).total == 0
            if count == 3:
                raise KeyError

    async def main():
        all_inside = asyncio.Barrier(3)
        uploads = (upload(count, all_inside) for count in (1, 2, 3))
        return await asyncio.gather(*uploads, return_exceptions=True)

    assert list(map(repr, asyncio.run(main()))) == ["None", "None", "KeyError()"]
    app.drain()
    assert (sorted(seen), sorted(finished)) == ([1, 1, 2, 2, 2], [(1, 0, 0), (2, 0, 0)])


def test_an_async_block_commits_with_its_handler(app, orders, albums, finished, note):
    thumbnails = app.queue("thumbnails")
    thumbnails.handler()(note)

    @orders.transacted()
    async def upload(message, tx):
        async with app.group() as photos:
            await albums.asend("album", after=photos)
            await thumbnails.asend_many(range(2), group=photos)
        assert message.attempt == 2

    orders.send("photos")
    app.drain()
    assert finished == [(2, 0, 0)]


def test_a_misspelled_option_of_a_task_is_refused_at_once(orders):
    with pytest.raises(ferryq.InvalidMessage, match="did you mean 'group'"):
        orders.task("resize")(lambda: None).using(groups="photos")


def test_an_async_block_tells_of_duplicates_once_it_has_committed(app, orders):
    async def main():
        async with app.group() as photos:
            ids = [await orders.asend(n, id="cover", group=photos) for n in range(2)]
            with pytest.raises(ferryq.TransactionError, match="after the block"):
                assert ids[0].duplicate
        return [id.duplicate for id in ids]

    assert asyncio.run(main()) == [False, True]
