"""A PostgreSQL database: connecting and reconnecting, finding the schema, sharing its clock."""

import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import psycopg
from psycopg_pool import ConnectionPool

from ferryq.errors import ConfigError, StorageError, Unavailable
from ferryq.storage import migrations
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.notifications import Listener
from ferryq.storage.options import ConnectionOptions
from ferryq.storage.postgres import driver as drivers
from ferryq.storage.postgres import errors
from ferryq.storage.postgres.admission import Admission, Exhausted, Place, Use
from ferryq.storage.postgres.clock import Clock
from ferryq.storage.postgres.connection import BorrowedConnection, PooledDatabase
from ferryq.storage.postgres.foreign import ForeignConnection, ForeignDriver
from ferryq.storage.postgres.notifier import Merger, NotifyListener
from ferryq.storage.postgres.pool import DriverPool, PooledDriver
from ferryq.storage.postgres.pooled import PooledConnection
from ferryq.storage.postgres.sending_connection import KeptConnection, SendingConnection
from ferryq.storage.postgres.session import ServerSession

Pooled = TypeVar("Pooled", bound=PooledConnection)

OLDEST_SERVER = 14
RECONNECT_FOR, RECONNECT_EVERY = 30.0, 0.1
PUBLIC = ("service", "host", "hostaddr", "port", "dbname", "user", "sslmode", "options")
IDENTITY = "select current_database()::text, extract(epoch from pg_postmaster_start_time())::text"


class PostgresDatabase(PooledDatabase):
    """A PostgreSQL database, reached directly or through a pooler."""

    dialect = "postgres"
    single_writer = False

    def __init__(self, url: str, options: ConnectionOptions) -> None:
        self._parameters = drivers.parse_url(url, options.password)
        host, port, name = (self._parameters.get(key, "") for key in ("host", "port", "dbname"))
        label = f"PostgreSQL database {name!r} at {host}:{port}".rstrip(":")
        super().__init__(url, label, options)
        self.admission = Admission(options.max_connections, label)
        self._pool = DriverPool(self._parameters, options.max_connections)
        self._kept = KeptConnection()
        self.schema = self.channel = ""
        self.merger = Merger()
        self._codec = "utf-8"
        self._schema_lock = threading.RLock()
        self.clock = Clock()
        self._identity: object = None
        self._verified: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def public_location(self) -> str:
        public = {key: self._parameters[key] for key in PUBLIC if self._parameters.get(key)}
        return f"postgresql://?{urlencode(public, quote_via=quote, safe='/')}"

    def _reopened(self) -> "PostgresDatabase":
        twin = PostgresDatabase(self.location, self.options)
        twin.admission, twin._pool = self.admission, self._pool
        self.admission.add_worker(twin)
        self._kept.put_back()
        if len(self.admission.workers) == 1:
            self._pool.close()  # It opens again with a worker's sizes.
        return twin

    def identity(self) -> object:
        with closing(self._open(self._parameters)) as driver:
            return driver.execute(IDENTITY).fetchone()

    def now(self) -> float:
        if not self.channel:
            self.release(self.acquire())
        return self.clock.now() + self.skew.seconds

    def storable(self, text: str) -> str:
        return text.encode(self._codec, "backslashreplace").decode(self._codec)

    # The pool

    def acquire(self) -> Connection:
        return self._acquire(self._own_use())

    def acquire_for_send(self) -> SendingConnection:
        """Take a connection without reading an old clock again, as the send will check that."""
        return self._made_ready(self._take_for_send, reads_clock=False)

    def _take_for_send(self) -> SendingConnection:
        return self._kept.take() or SendingConnection(self, self._own_use())

    def _own_use(self) -> Use:
        return Use.WORKER if self in self.admission.workers else Use.STATEMENT

    @contextmanager
    def beside(self, connection: Connection) -> Iterator[Connection]:
        if isinstance(connection, BorrowedConnection):
            own = self.acquire()
        elif not connection.in_transaction:
            own = connection  # With a second in the pool, sends would alternate at half the rate.
        else:
            try:
                own = self._acquire(Use.NESTED)
            except Exhausted:
                own = connection
        try:
            yield own
        finally:
            if own is not connection:
                self.release(own)

    def _acquire(self, use: Use) -> PooledConnection:
        take = partial(PooledConnection, self, use)
        return self._made_ready(take, reads_clock=self.clock.is_old())

    def _made_ready(self, take: Callable[[], Pooled], *, reads_clock: bool) -> Pooled:
        """Take a connection and set it up. If it is lost meanwhile, another takes its place."""
        since = time.monotonic()
        while True:
            connection = take()
            try:
                if reads_clock or not self.clock.is_known:
                    self.clock.read(connection)
                if not self.channel:
                    self._ensure_schema(connection)
                connection.run_on_connect()
            except BaseException as error:
                is_lost = isinstance(error, Unavailable) and connection.driver.closed
                self.discard(connection)
                if not (is_lost and self._may_reconnect(since)):
                    raise
                time.sleep(RECONNECT_EVERY)
            else:
                return connection

    def check_out(self, use: Use) -> tuple[Place, ServerSession]:
        self._kept.put_back()
        place = self.admission.take(use, self._kept.put_back)
        try:
            return place, self._wait_for_session()
        except BaseException:
            self.admission.give_back(place)
            raise

    def check_in(self, place: Place, session: ServerSession) -> None:
        if self.admission.holds(place):
            try:
                if not session.is_reusable():
                    session.close()
                session.put_back()
            finally:
                self.admission.give_back(place)

    def release(self, connection: Connection) -> None:
        if type(connection) is SendingConnection and connection.session.is_reusable():
            self._kept.keep(connection)
            return
        assert isinstance(connection, PooledConnection)
        try:
            if connection.in_transaction:
                connection.rollback()
        finally:
            self.check_in(connection.place, connection.session)

    def discard(self, connection: Connection) -> None:
        assert isinstance(connection, PooledConnection)
        connection.close()
        self.check_in(connection.place, connection.session)

    def close(self) -> None:
        self.admission.workers.discard(self)
        self._pool.close()
        self._kept.put_back()

    def before_fork(self) -> None:
        self._kept.put_back()
        if not self.admission.in_use() and not self.admission.workers:
            self._pool.close()  # so that a sender forks with no thread of Ferryq's

    def forked(self) -> None:
        self.admission.forget()
        self._pool.forget()
        self._kept = KeptConnection()
        self._schema_lock = threading.RLock()

    # Connecting

    def _wait_for_session(self) -> ServerSession:
        since = time.monotonic()
        while True:
            try:
                if session := self._next_session():
                    return session
            except Unavailable:
                if not self._may_reconnect(since):
                    raise
                time.sleep(RECONNECT_EVERY)

    def _may_reconnect(self, since: float) -> bool:
        """Give a server that has answered before some time to come back."""
        has_time = time.monotonic() - since <= RECONNECT_FOR
        return bool(self.channel) and self._waits_out_outages and has_time

    def _next_session(self) -> ServerSession | None:
        """Take a connection from the pool. None means that it had died there."""
        try:
            driver, pool = self._pool.get(under_worker=bool(self.admission.workers))
        except psycopg.Error as error:
            # It is not chained, since the driver's error holds the connection's settings.
            raise errors.explain(error, self.label, lost=True) from None
        session: ServerSession | None = None
        try:
            if not driver.has_hung_up():
                session = driver.session or self._start_session(driver, pool)
        finally:
            if not session:
                driver.close()
                pool.putconn(driver)
        return session

    def _start_session(
        self, driver: PooledDriver, pool: ConnectionPool[PooledDriver]
    ) -> ServerSession:
        self._check_not_barred()
        if (version := driver.info.server_version // 10_000) < OLDEST_SERVER:
            raise StorageError(
                f"{self.label} is of version {version}; upgrade it to {OLDEST_SERVER} or later"
            )
        try:
            driver.session = session = ServerSession(driver, partial(pool.putconn, driver))
        except psycopg.Error as error:
            raise errors.explain(error, self.label, lost=driver.closed) from error
        driver.pool = pool
        driver.is_lost = partial(_is_lost, session, self._parameters, weakref.ref(self._pool))
        self.clock.is_known, self._identity = False, None  # as it may be another server now
        return session

    def _open(self, parameters: dict[str, Any]) -> drivers.Driver:
        try:
            return drivers.connect(parameters)
        except psycopg.Error as error:
            raise errors.explain(error, self.label, lost=True) from None

    def _ensure_schema(self, connection: PooledConnection) -> None:
        with self._schema_lock:
            if self.channel:
                return
            [(schema, encoding)] = connection.fetch("database.home")
            if not schema:
                raise StorageError(f"{self.label} has no schema on its search_path; create one")
            self.schema, self._codec = schema, _codec(encoding)
            migrations.ensure_schema(connection)
            if self.options.creates and connection.fetch("database.functions_left_behind"):
                self._repair_functions(connection)
            self.channel = f"ferryq{connection.fetch_value('database.meta_oid')}"

    def _repair_functions(self, connection: PooledConnection) -> None:
        """Point the functions at their schema again, after it was renamed or copied."""
        with atomically(connection):
            connection.lock("functions")
            for (function,) in connection.fetch("database.functions_left_behind"):
                connection.run_script(f"alter function {function} set search_path = {{schema}}")

    @contextmanager
    def borrow(self, driver: Any, *, reads_clock: bool = True) -> Iterator[Connection]:
        if not isinstance(driver, psycopg.Connection | ForeignDriver):
            raise ConfigError(
                f"tx must be a psycopg, psycopg2 or asyncpg connection to {self.label}, "
                f"not a {type(driver).__module__}.{type(driver).__name__}"
            )
        if current := self.current_transaction(driver):
            with current as joined:
                yield joined
            return
        if driver.closed and not getattr(driver, "broken", False):
            raise ConfigError("tx is a closed connection; send before closing it")
        connection = BorrowedConnection(self, driver)
        session: object = driver
        if isinstance(driver, ForeignDriver):
            connection, session = ForeignConnection(self, driver), driver.connection
        if not self.channel:
            self._check_holds_no_lock(connection)
        if session not in self._verified:
            self._check_same_database(connection)
            self._verified.add(session)
        if reads_clock and self.clock.is_old():
            self.release(self.acquire())
        yield connection
        connection.notify()

    def _check_same_database(self, connection: BorrowedConnection) -> None:
        if (theirs := connection.execute(IDENTITY, {}).rows) == self._identity:
            return
        with self.beside(connection) as own:
            assert isinstance(own, PooledConnection)
            self._identity = ours = own.execute(IDENTITY, {}).rows
        if theirs != ours:
            raise ConfigError(
                f"tx is connected to another database than the queue's, {self.label}; "
                "pass a connection to that one"
            )

    def _check_holds_no_lock(self, connection: BorrowedConnection) -> None:
        """Refuse at once a migration that would wait for the caller's own transaction."""
        for (schema,) in connection.fetch("database.schemas_locked"):
            version = f"select version from {schema.replace('%', '%%')}.ferryq_meta"
            if connection.execute(version, {}).rows < [(migrations.SCHEMA_VERSION,)]:
                raise StorageError(
                    f"{self.label} needs migrating, but tx has locked Ferryq's tables; "
                    "end that transaction, and run `ferryq migrate`"
                )

    def listen(self) -> Listener:
        self.now()  # which finds the channel
        url = self.options.listen_url
        parameters = drivers.parse_url(url, self.options.password) if url else self._parameters

        def listening() -> drivers.Driver:
            driver = self._open(parameters)
            try:
                [(pid,)] = driver.execute("select pg_backend_pid()")
                # Through a pooler it would be left behind on some other client's connection.
                if url or pid == driver.info.backend_pid:
                    driver.execute(f"listen {self.channel}")
            except psycopg.Error as error:
                driver.close()
                raise errors.explain(error, self.label, lost=True) from error
            return driver

        # It may go to another URL, so a closed connection holds its place in the pool.
        place, session = self.check_out(Use.LISTENER)
        session.close()
        try:
            return NotifyListener(listening, partial(self.check_in, place, session))
        except BaseException:
            self.check_in(place, session)
            raise

    def evict(self, connection: Connection, worker: int) -> None:
        if worker != self.worker:
            connection.fetch("database.terminate", name=f"ferryq {worker} %")


def _is_lost(
    session: ServerSession, parameters: dict[str, Any], pool: weakref.ref[DriverPool]
) -> bool:
    """Ask the server, over a new connection, whether it is still at work for a silent one."""
    try:
        probe = drivers.connect(parameters)
    except psycopg.Error as error:
        # A server that refuses newcomers may still be serving this one.
        return isinstance(error, psycopg.errors.ConnectionTimeout)
    with closing(probe):
        lost = session.is_lost(probe, drivers.SILENCE_TIMEOUT)
    if lost and (others := pool()):
        others.close()  # They went the same way, and each would take as long to find out.
    return lost


def _codec(server_encoding: str) -> str:
    """Give a Python codec for characters that an encoding of PostgreSQL's is sure to hold."""
    if server_encoding in ("UTF8", "SQL_ASCII"):
        return "utf-8"
    if re.fullmatch(r"(LATIN|WIN)\d+", server_encoding):
        return server_encoding.replace("WIN", "cp")
    return "ascii"
