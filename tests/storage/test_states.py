"""The SQL moves messages exactly as the table of transitions says."""

from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace

from ferryq.model.claims import Take
from ferryq.model.rows import Failure
from ferryq.model.states import TRANSITIONS, Event, State
from ferryq.storage.settlement import WORKER_DIED
from ferryq.storage.source import Outcomes

LOG = {
    "insert": "insert into moves values (null, new.state)",
    "update": "insert into moves select old.state, new.state where old.state <> new.state",
    "delete": "insert into moves values (old.state, null)",
}


@pytest.fixture
def source(app):
    with closing(app.store.source(lease=10**6)) as source:
        source.coordinator.join({"pools": []})
        yield source


def claim(source, queue="orders"):
    source.coordinator.follow_declarations()
    return source.claim(queue, [Take(0, "", 0, 99)], None, 99, 10**6, durable=True)


def moves_of(event):
    before, after = TRANSITIONS[event]
    return {(old, new) for old in before or [None] for new in after or [None]}


@pytest.fixture
def expect(app, sql, source):
    """`with expect(*events)` checks that the block makes every move of theirs, and no other."""
    sql("create table moves (old integer, new integer)")
    for change, action in LOG.items():
        trigger = f"create trigger log_{change} after {change} on ferryq_messages for each row"
        if source.database.dialect == "sqlite":
            sql(f"{trigger} begin {action}; end")
        else:
            body = f"$$ begin {action}; return null; end $$"
            sql(f"create function log_{change}() returns trigger language plpgsql as {body}")
            sql(f"{trigger} execute function log_{change}()")

    @contextmanager
    def expecting(*events, wholly=None):
        sql("delete from moves")
        yield
        moves = set(map(tuple, sql("select * from moves")))
        allowed = set().union(*map(moves_of, events))
        assert moves >= (moves_of(wholly) if wholly else allowed)
        # Whatever touches an order key may also admit that key's next message.
        assert moves <= allowed | moves_of(Event.ADMIT)

    return expecting


def fill(app, source, name):
    """Give a queue a message in each state, with the state's name as its id."""
    queue = app.queue(name)
    for id in ("dead", "running"):
        queue.send(0, id=id, order_key=id)
    source.promote(name)
    dead = min(claim(source, name), key=lambda row: row.seq)
    source.settle({name: Outcomes(failures=[Failure(dead, True, None, "no")])})
    queue.send(0, id="ready", ttl=50)
    queue.send(0, id="delayed", ttl=50, delay=40)
    queue.send(0, id="blocked", ttl=50, order_key="running")
    assert [queue.find(state.name.lower()).state for state in State] == [
        state.name.lower() for state in State
    ]
    return queue


def test_the_moves_of_a_message_that_is_still_to_run(app, source, expect):
    def settle(**outcomes):
        source.settle({"orders": Outcomes(**outcomes)})

    def claim_all():
        source.promote("orders")
        return sorted(claim(source), key=lambda row: row.seq)

    orders = app.queue("orders")
    with expect(Event.SEND):
        orders.send("plain")
        orders.send("delayed", delay=10)
        orders.send("first", order_key="key")
        orders.send("second", order_key="key")
        app.topic("news").send("unmatched")
    source.database.skew.seconds += 20
    with expect(Event.PROMOTE):
        source.promote("orders")
    with expect(Event.CLAIM):
        plain, delayed, first = claim_all()
        [second] = source.ready.claim_successors("orders", [first], 1, lambda _: True)
    with expect(Event.RELEASE):
        settle(released=[plain, second])
    [plain] = claim_all()
    with expect(Event.RETRY):
        retries = [(plain, 0), (delayed, 10), (first, 10)]
        settle(failures=[Failure(row, True, delay, "no") for row, delay in retries])
    claimed = claim_all()
    with expect(Event.ACKNOWLEDGE):
        settle(handled=claimed)
    with expect(Event.SEND, wholly=Event.ADMIT):
        orders.send("now", order_key="a")
        orders.send("later", order_key="b", delay=10)
        source.promote("orders")


def test_a_redriven_message_blocks_the_later_ones_of_its_key(app, source, expect):
    orders = app.queue("orders")
    for key in (None, "a", "b"):
        orders.send("dies", order_key=key)
    orders.send("ready", order_key="a")
    orders.send("delayed", order_key="b", delay=999)
    source.promote("orders")
    deaths = [Failure(row, True, None, "no") for row in claim(source)]
    source.settle({"orders": Outcomes(failures=deaths)})
    source.promote("orders")
    with expect(Event.REDRIVE, Event.BLOCK):
        orders.retry_dead()


def test_the_ways_in_which_a_message_ends(app, source, expect):
    ids = [state.name.lower() for state in State]
    orders = fill(app, source, "orders")
    with expect(Event.CANCEL):
        assert [id for id in ids if orders.cancel(id)] == ["ready", "delayed", "blocked"]
    mail = fill(app, source, "mail")
    with expect(Event.PURGE):
        mail.purge_dead(ids)
    source.database.skew.seconds += 60
    with expect(Event.EXPIRE):
        source.coordinator.sweep()
    fill(app, source, "scratch")
    with expect(Event.DISCARD, Event.PURGE):
        app.store.queue("scratch").erase()
    fill(app, source, "news")
    with expect(Event.DIE):
        app.store.declare("news", {"is_topic": True})
        app.store.declarations()


def test_removing_a_subscription_leaves_none_of_a_keys_line(app):
    news = app.topic("news")
    news.subscription("all").send_many(range(3), order_key="key")
    news.unsubscribe("all")
    assert app.queue("news/all").stats().ready == 0


@pytest.mark.parametrize(
    ("saved", "lapses", "crashes", "attempts"),
    [(0, True, 1, 0), (3, True, 4, 0), (100, True, 100, 0), (-2, True, 3, 1), (-2, False, 2, 0)],
)
def test_only_a_marked_message_is_charged_for_a_death(
    app, source, saved, lapses, crashes, attempts
):
    orders = app.queue("orders")
    id = orders.send("tea")
    with closing(app.store.source(lease=10)) as first:
        first.coordinator.join({})
        [row] = claim(first)
        first.save("orders", replace(row, crashes=saved))
        assert source.coordinator.recover(first.coordinator.worker) == 0
        if lapses:
            source.database.skew.seconds += 20
            assert source.coordinator.recover(first.coordinator.worker) == 1
        else:
            first.coordinator.leave()

    [row] = claim(source)

    assert (row.crashes, row.attempts) == (crashes, attempts)
    assert orders.find(id).reason == (WORKER_DIED if attempts else None)


def test_a_message_that_had_started_gets_its_ttl_anew_when_handed_back(app, source):
    orders = app.queue("orders")
    orders.send_many(["started", "unstarted"], ttl=100)
    started, unstarted = sorted(claim(source), key=lambda row: row.seq)
    source.database.skew.seconds += 150
    source.settle({"orders": Outcomes(released=[replace(started, started=True), unstarted])})
    source.coordinator.sweep()
    assert [letter.body for letter in orders.dead_letters()] == ["unstarted"]
