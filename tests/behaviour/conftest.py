import pytest


class Ledger:
    """A table for handlers to write to, read back through a connection of its own."""

    def __init__(self, sql, on_postgres):
        self._sql = sql
        self.mark = "%s" if on_postgres else "?"
        key = "bigserial" if on_postgres else "integer"
        sql(f"create table ledger (place {key} primary key, item text unique)")

    def write(self, tx, item):
        tx.execute(f"insert into ledger (item) values ({self.mark})", [str(item)])

    @property
    def items(self):
        return [item for (item,) in self._sql("select item from ledger order by place")]

    @property
    def numbers(self):
        return list(map(int, self.items))


@pytest.fixture
def on_postgres(database):
    return database.startswith("postgresql")


@pytest.fixture
def ledger(sql, on_postgres):
    return Ledger(sql, on_postgres)


@pytest.fixture
def orders(app):
    return app.queue("orders", retry_delay=0)


@pytest.fixture
def advance(app):
    """Moves the app's clock, and so that of its workers, forward."""

    def by(seconds):
        app.store.database.skew.seconds += seconds

    return by
