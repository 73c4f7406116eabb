"""A PostgreSQL database: connecting and reconnecting, creating the schema, sharing its clock."""

import re
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row

from ferryq.errors import ConfigError, StorageError, Unavailable
from ferryq.storage.database import Database, atomically, schema
from ferryq.storage.link import Link, ended_by_user
from ferryq.storage.postgres.bell import Merger, NotifyBell
from ferryq.storage.postgres.connection import Connection
from ferryq.storage.postgres.link import AT_WORK, OUTAGES, PLANNER, PostgresLink
from ferryq.storage.rings import Bell

RECONNECT_FOR = 30.0
CLOCK_HOLDS = 60.0
# Without these a silent network could hold a connection for hours.
DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
SERVER = """
    select pg_backend_pid(), quote_ident(current_schema()),
        current_setting('default_transaction_isolation'), current_setting('synchronous_commit')
"""
FIND_SCHEMA = """
    select quote_ident(nspname), class.oid from pg_class class
    join pg_namespace space on space.oid = relnamespace
    where relname = 'ferryq_meta' and nspname = any(current_schemas(false))
    order by array_position(current_schemas(false), nspname)
"""
IDENTITY = "select current_database()::text, date_part('epoch', pg_postmaster_start_time())"
CREATION_LOCK = 0x66657272797121


class PostgresDatabase(Database):
    dialect = "postgres"
    single_writer = False

    def __init__(self, url: str, listen_url: str | None) -> None:
        self._options = _options(url)
        self._listen_url = listen_url
        host, port, name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
        super().__init__(url, label=f"PostgreSQL database {name!r} at {host}:{port}".rstrip(":"))
        self.schema = self.channel = ""
        self.odd_defaults = False
        """Whether a statement left to the server's defaults would be unsafe or too strict."""
        self.synchronous_commit = "on"
        self.merger = Merger()
        self._clock_offset = 0.0
        self._clock_read_at = float("-inf")
        self._numbers = count(1)
        self._verified: weakref.WeakSet[psycopg.Connection[Any]] = weakref.WeakSet()

    def _reopened(self) -> "PostgresDatabase":
        return PostgresDatabase(self.location, self._listen_url)

    def identity(self) -> object:
        link = PostgresLink(self, self._open(self._options))
        with closing(link):
            return link.script(IDENTITY).fetchone()

    def now(self) -> float:
        if not self.channel:
            self.release(self.acquire())
        return time.monotonic() + self._clock_offset + self.skew.seconds

    def acquire(self) -> Link:
        link = super().acquire()
        if time.monotonic() - self._clock_read_at > CLOCK_HOLDS:
            self._read_clock(link)
        return link

    def _read_clock(self, link: Link) -> None:
        asked_at = time.monotonic()
        server_time = link.value("select date_part('epoch', clock_timestamp())")
        self._clock_read_at = time.monotonic()
        self._clock_offset = server_time - (asked_at + self._clock_read_at) / 2

    def explain(self, error: psycopg.Error, *, lost: bool) -> StorageError:
        detail = " ".join((error.diag.message_primary or str(error)).split())
        if lost or error.sqlstate in OUTAGES:
            problem = f"{self.label} is unavailable ({detail}); check the URL and server"
            return Unavailable(problem, database=self.label)
        if error.sqlstate == "42501":
            return StorageError(f"{self.label}: {detail}; grant the role that right")
        return StorageError(f"{self.label} refused: {detail}")

    def connect(self) -> Link:
        """A server that has answered before is given time to come back."""
        self._check_not_barred()
        deadline = time.monotonic() + RECONNECT_FOR
        while True:
            try:
                return self._connect()
            except Unavailable:
                if not (self.channel and self._waits_out_outages) or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _connect(self) -> Link:
        name = f"ferryq {self.worker} {next(self._numbers)}"
        options = self._options | ({"application_name": name} if self.worker else {})
        connection = self._open(options)
        link = PostgresLink(self, connection, name)
        try:
            # As a script, since a transaction's settings would hide the server's.
            [(pid, home, isolation, synchronous)] = link.script(SERVER).fetchall()
            if pid == connection.info.backend_pid:  # a pooler makes up its own
                connection.prepare_threshold = 2
            self.synchronous_commit = "on" if synchronous == "off" else synchronous
            self.odd_defaults = synchronous == "off" or isolation != "read committed"
            self._read_clock(link)
            with self._setup:
                if not self.channel:
                    self._ensure_schema(link, home)
        except BaseException:
            link.close()
            raise
        return link

    def _open(self, options: dict[str, Any]) -> Connection:
        try:
            return Connection.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            # Not chained: the driver's error holds the connection's settings.
            raise self.explain(error, lost=True) from None

    def _ensure_schema(self, link: PostgresLink, home: str | None) -> None:
        def find() -> Any:
            return link.script(FIND_SCHEMA).fetchone()

        if not (found := find()):
            if home is None:
                raise StorageError(f"{self.label} has no schema on its search_path; create one")
            with atomically(link):
                link.script(f"select pg_advisory_xact_lock({CREATION_LOCK})")
                if not find():
                    link.script(_definitions(home))
            found = find()
        self.schema, oid = found
        self.check_version(link.value("select version from ferryq_meta"))
        self.channel = f"ferryq{oid}"

    @contextmanager
    def borrow(self, connection: Any) -> Iterator[Link]:
        if not isinstance(connection, psycopg.Connection):
            raise ConfigError(
                f"tx must be a psycopg connection to {self.label}, "
                f"not a {type(connection).__module__}.{type(connection).__name__}"
            )
        if isinstance(connection, Connection) and not connection.lent:
            raise ended_by_user("this tx belongs to a transaction that has ended")
        if connection.closed and not connection.broken:
            raise ConfigError("tx is a closed connection; send before closing it")
        link = PostgresLink(self, connection)
        if connection not in self._verified or time.monotonic() - self._clock_read_at > CLOCK_HOLDS:
            with self.beside(link) as own:
                if own.rows(IDENTITY) != link.rows(IDENTITY):
                    raise ConfigError(
                        f"tx is connected to another database than the queue's, {self.label}; "
                        "pass a connection to that one"
                    )
            self._verified.add(connection)
        yield link
        if link.rings:
            link.script(*link.notifications())

    @contextmanager
    def beside(self, link: Link) -> Iterator[Link]:
        own = self.acquire()
        try:
            yield own
        finally:
            self.release(own)

    def listen(self) -> Bell:
        self.release(self.acquire())
        options = _options(self._listen_url) if self._listen_url else self._options

        def listening() -> psycopg.Connection[Any]:
            connection = self._open(options)
            try:
                cursor = psycopg.Cursor(connection, row_factory=tuple_row)
                [(pid,)] = cursor.execute("select pg_backend_pid()")
                # Through a pooler it would be left behind on some other client's connection.
                if pid == connection.info.backend_pid:
                    cursor.execute(f"listen {self.channel}")
            except psycopg.Error as error:
                raise self.explain(error, lost=True) from error
            return connection

        return NotifyBell(listening)

    def evict(self, link: Link, worker: int) -> None:
        if worker != self.worker:
            self.terminate(link, f"ferryq {worker} %")

    def terminate(self, link: Link, pattern: str) -> None:
        """End the open transactions of the connections with such a name, where we may.

        A pooler's other clients inherit names, so it takes more than a name to be a worker's.
        """
        link.rows(
            """
            select pg_terminate_backend(pid) from pg_stat_activity
            where xact_start is not null and (
                    application_name like :marked
                    or application_name like :pattern and query like :claiming
                )
                and datname = current_database() and usename = current_user
                and pid <> pg_backend_pid()
            """,
            pattern=pattern,
            marked=pattern + AT_WORK,
            claiming="%ferryq_claim(%",
        )


def _options(url: str) -> dict[str, Any]:
    authority = url.partition("://")[2].partition("?")[0]
    try:
        # With a stray @ or /, a part of the password would be shown as the host or database.
        if authority.count("@") > 1 or "@" in authority.partition("/")[2]:
            raise ValueError
        options = conninfo_to_dict(url)
        if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
            raise ValueError
    except (psycopg.Error, ValueError):
        raise ConfigError(
            "the PostgreSQL URL is not valid; write postgresql://user:password@host:port/database, "
            "percent-encode any special characters, and give only libpq's parameters after ?"
        ) from None
    return DEFAULTS | options | {"client_encoding": "utf8"}


def _definitions(home: str) -> str:
    tables = (
        schema()
        .replace(" serial ", " bigint generated by default as identity ")
        .replace(" text", ' text collate "C"')
    )
    settings = (*PLANNER, "enable_sort = off", "plan_cache_mode = force_generic_plan")
    clauses = " ".join(f"set {setting}" for setting in (*settings, f"search_path = {home}"))
    functions = Path(__file__).with_name("functions.sql").read_text("utf-8")
    # Vacuum by the number of dead rows, however long the backlog beside them.
    vacuum = "autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0"
    # Compressing a large body takes several times as long as storing it.
    tuning = f"alter table ferryq_messages set ({vacuum}), alter body set storage external"
    return tables + functions.replace("{settings}", clauses) + tuning
