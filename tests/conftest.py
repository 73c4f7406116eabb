import functools
import signal
from contextlib import closing

import hypothesis
import psycopg
import pytest

import ferryq
from tests.support import databases
from tests.support import pgbouncer as pooler
from tests.support.postgres import HOW_TO_INSTALL, Postgres, find_binaries
from tests.support.proxy import Proxy
from tests.support.requirements import require

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def postgres():
    """The server that one test process shares. To stop or restart one, use `own_postgres`."""
    require(find_binaries(), HOW_TO_INSTALL)
    with Postgres() as server:
        yield server


@pytest.fixture
def own_postgres():
    """A server for this test alone."""
    require(find_binaries(), HOW_TO_INSTALL)
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def pgbouncer_url(postgres, postgres_url):
    """The database of `postgres_url`, behind PgBouncer in transaction mode."""
    require(pooler.find_binary(), pooler.HOW_TO_INSTALL)
    with pooler.PgBouncer(postgres) as pgbouncer:
        yield pgbouncer.pooled(postgres_url)


@pytest.fixture(params=["postgres_url", "pgbouncer_url"])
def url(request):
    """A fresh PostgreSQL database, reached directly and through PgBouncer."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(url):
    """A proxy for the database at `url`, which is reached by `proxy.in_front_of(url)`."""
    with Proxy(int(psycopg.conninfo.conninfo_to_dict(url)["port"])) as proxy:
        yield proxy


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "queue.db")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """A fresh database of each kind, as the path or URL that `ferryq.App` takes."""
    return request.getfixturevalue(
        {"sqlite": "sqlite_path", "postgres": "postgres_url"}[request.param]
    )


@pytest.fixture
def app(database):
    with closing(ferryq.App(database)) as app:
        yield app


@pytest.fixture
def sql(database):
    """`sql(text, params=())` runs a statement beside Ferryq, with `?` placeholders on both."""
    return functools.partial(databases.execute, database)


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and the processes that tests start would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
