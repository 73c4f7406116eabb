"""A batch through SQLAlchemy equals its messages run one by one."""

from contextlib import suppress

import pytest
from sqlalchemy import Connection, MetaData, event, insert, inspect, select
from sqlalchemy.orm import Session

import ferryq
from tests.integrations.orm_sales import Base, Sale, dead


@pytest.mark.parametrize("how", ["get_bind", "binds", "bind_arguments", "swallowed"])
def test_a_bind_of_the_sessions_own_fails_the_message(app, engine, orders, sold, how):
    class Routed(Session):
        def get_bind(self, *args, **options):
            return engine

    class Bound(Session):
        def __init__(self, *args, **options):
            super().__init__(*args, binds={Base: engine}, **options)

    annotation = {"get_bind": Routed, "binds": Bound}.get(how, Session)

    @orders.transacted()
    def record(message, tx: annotation):
        if how == "swallowed":
            with suppress(ferryq.ConfigError):
                tx.connection(bind_arguments={"bind": engine})
        elif how == "bind_arguments":
            tx.execute(insert(Sale).values(item=message.body), bind_arguments={"bind": engine})
        else:
            tx.add(Sale(item=message.body))

    orders.send_many(["a", "b"])

    assert (app.drain().handled, sold(), dead(orders)) == (0, [], ["a", "b"])
    assert "a bind of its own" in orders.dead_letters()[0].reason
    assert engine.pool.checkedout() == 0


def test_a_subclass_that_chooses_the_batchs_connection_commits(app, orders, sold):
    class Routed(Session):
        def get_bind(self, *args, **options):
            return self.bind

    @orders.transacted()
    def record(message, tx: Routed):
        tx.add(Sale(item=message.body))

    orders.send_many(["a", "b"])
    assert (app.drain().commits, sold()) == (1, ["a", "b"])


@pytest.mark.parametrize("annotation", [Session, Connection])
def test_execution_options_hold_for_their_message_alone(app, orders, sold, annotation):
    """The table is named as in a tenant's schema, which only the map leads away from."""
    seen = []

    @orders.transacted()
    def record(message, tx: annotation):
        options = {"schema_translate_map": {"tenant": None}} if message.body == "mapped" else {}
        if annotation is Session:
            connection = tx.connection(execution_options=options)
        else:
            connection = tx.execution_options(**options) if options else tx
        seen.append(dict(connection.get_execution_options()) == options)
        table = Sale.__table__.to_metadata(MetaData(), schema="tenant" if options else None)
        tx.execute(insert(table).values(item=message.body))

    orders.send_many(["first", "mapped", "next"])

    assert (app.drain().commits, sold()) == (1, ["first", "mapped", "next"])
    assert seen == [True] * 3


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        (Session, "after_begin"),
        (Session, "do_orm_execute"),
        (Session, "before_commit"),
        (Connection, "before_cursor_execute"),
    ],
)
def test_a_listener_on_tx_is_called_for_its_message_alone(app, orders, annotation, name):
    called_for = []

    @orders.transacted()
    def record(message, tx: annotation):
        if message.body == "b":
            event.listen(tx, name, lambda *_: called_for.append(message.body))
        tx.execute(select(1))

    orders.send_many(["a", "b", "c"])
    assert (app.drain().commits, called_for) == (1, ["b"])


class Noting(Session):
    def __init__(self, *args, **options):
        super().__init__(*args, info={"made": True}, **options)
        self.notes = []


@pytest.mark.parametrize(
    ("annotation", "notes"),
    [
        (Connection, lambda tx: tx.info.setdefault("notes", [])),
        (Session, lambda tx: tx.info.setdefault("notes", [])),
        (Session, lambda tx: tx.connection().info.setdefault("notes", [])),
        (Session, lambda tx: vars(tx).setdefault("notes", [])),
        (Noting, lambda tx: tx.notes),
        (Noting, lambda tx: tx.info.pop("made") and []),
    ],
)
def test_what_a_handler_leaves_on_tx_is_gone_for_the_next(app, orders, annotation, notes):
    @orders.transacted()
    def record(message, tx: annotation):
        (found := notes(tx)).append(message.body)
        return found

    replies = [orders.request(item) for item in "abc"]
    assert app.drain().commits == 1
    assert [reply.result(30) for reply in replies] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "invalidate"])
def test_ending_a_session_that_has_run_nothing_is_noticed(app, orders, sold, ending):
    @orders.transacted()
    def record(message, tx: Session):
        tx.add(Sale(item=message.body))
        if message.body == "b":
            with suppress(Exception):
                getattr(tx, ending)()

    orders.send_many(["a", "b", "c"])
    app.drain()
    assert (sold(), dead(orders)) == (["a", "c"], ["b"])


def test_a_subclasss_listeners_fire_for_each_message_as_at_a_commit(app, orders, sold):
    class Audited(Session):
        pass

    @event.listens_for(Audited, "before_commit")
    def audit(session):
        session.info["late"] = [f"late {sale.item}" for sale in session.new]
        session.add_all([Sale(item=f"audit {sale.item}") for sale in session.new])

    @event.listens_for(Audited, "after_flush_postexec")
    def add_more(session, _):
        session.add_all(Sale(item=item) for item in session.info.pop("late", []))

    @orders.transacted()
    def record(message, tx: Audited):
        tx.add(Sale(item=message.body))

    orders.send_many(["a", "b"])

    assert app.drain().commits == 1
    assert sold() == ["a", "audit a", "audit b", "b", "late a", "late b"]


def test_an_object_from_one_call_can_be_added_in_the_next(app, orders, sql):
    sale = Sale(item="tea", count=0)

    @orders.transacted()
    def record(message, tx: Session):
        tx.connection(execution_options={"logging_token": message.id})
        tx.add(sale)
        sale.count += 1

    orders.send_many(range(3))
    assert (app.drain().commits, sql("select count from sales")) == (1, [(3,)])


def insert_stray(connection):
    connection.execute(insert(Sale).values(item="stray"))


@pytest.mark.parametrize(
    ("annotation", "keep", "use"),
    [
        (Session, lambda tx: tx, insert_stray),
        (Session, lambda tx: tx, lambda session: session.add(Sale(item="stray"))),
        (Session, lambda tx: tx.connection(), insert_stray),
        (Session, lambda tx: tx.query(Sale), lambda query: query.delete()),
        (Session, lambda tx: tx.get_transaction(), lambda it: insert_stray(it.session)),
        (Session, lambda tx: tx.connection().connection, lambda dbapi: dbapi.cursor()),
        (Connection, lambda tx: tx, insert_stray),
        (Connection, lambda tx: tx.engine, lambda engine: engine.connect()),
    ],
)
def test_a_kept_tx_cannot_write_in_a_later_call(app, orders, sold, annotation, keep, use):
    kept = []

    @orders.transacted()
    def record(message, tx: annotation):
        for earlier in kept:
            with pytest.raises(ferryq.TransactionError):
                use(earlier)
        kept.append(keep(tx))
        tx.execute(insert(Sale).values(item=message.body))

    orders.send_many(["a", "b"])

    assert (app.drain().commits, sold()) == (1, ["a", "b"])
    with pytest.raises(ferryq.TransactionError):
        use(kept[-1])


def test_a_session_that_nobody_kept_serves_again(app, orders):
    """This fails if SQLAlchemy changes so that reuse is lost, and with it an eighth of the rate."""
    sessions = set()

    @orders.transacted()
    def record(message, tx: Session):
        tx.add(Sale(item=message.body))
        sessions.add(tx.hash_key)

    orders.send_many(["a", "b", "c"])
    assert (app.drain().handled, len(sessions)) == (3, 1)


def test_a_later_failure_leaves_an_earlier_calls_objects_alone(app, orders):
    added = []

    @orders.transacted(batch=1)
    def record(message, tx: Session):
        added.append(Sale(item="tea"))
        tx.add(added[-1])

    orders.send_many(["first", "duplicate"])
    app.drain()
    assert (dead(orders), inspect(added[0]).detached) == (["duplicate"], True)
