"""One connection to PostgreSQL. It keeps no session state, so a transaction pooler may share it."""

import os
import re
import socket
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any, cast

import msgspec
import psycopg
from psycopg.rows import tuple_row

from ferryq.errors import CommitUnknown, StorageError, Unavailable
from ferryq.policy.lanes import Head
from ferryq.storage.database import atomically
from ferryq.storage.link import Busy, Claim, Kinds, Link, Terms, Trouble
from ferryq.storage.postgres.connection import HEALTHY, IDLE, Connection
from ferryq.storage.postgres.direct import Direct
from ferryq.storage.postgres.lone_sends import TYPES, LoneSends, insert_statement
from ferryq.storage.rings import Ring
from ferryq.storage.rows import COLUMNS, Row

if TYPE_CHECKING:
    from ferryq.storage.postgres.database import PostgresDatabase

CONFLICTS = ("40001", "40P01")
LOCK_TIMEOUT = "55P03"
DISK_FULL, READ_ONLY = "53100", "25006"
OUTAGES = (DISK_FULL, READ_ONLY, "53300", "57P01", "57P02", "57P03")
OUTDATED = "FQ001"
AT_WORK = " at work"
PLANNER = ("enable_seqscan = off", "enable_bitmapscan = off", "jit = off")


@lru_cache(maxsize=512)
def _translated(sql: str, schema: str) -> str:
    sql = re.sub(r"\bin (:\w+)", r"= any(\1)", sql)
    sql = re.sub(r"\beach\((:\w+)\)", r"(select unnest(\1::text[]) as value)", sql)
    sql = re.sub(r" indexed by \w+", "", sql).replace("opaque(", "(select ")
    sql = re.sub(r"(?<!:):([a-z_]\w*)", r"%(\1)s", sql)
    # Qualified, because a handler may change the search path.
    return re.sub(r"\bferryq_", lambda name: f"{schema.replace('%', '%%')}.{name[0]}", sql)


def _array(numbers: Collection[int]) -> str:
    return "{" + msgspec.json.encode(numbers).decode()[1:-1] + "}"


def _with_arrays(params: dict[str, Any]) -> dict[str, Any]:
    """The driver adapts a list of numbers one by one, in Python."""
    for name, value in params.items():
        if type(value) is list and value and type(value[0]) is int:
            params[name] = _array(value)
    return params


class PostgresLink(Link):
    database: "PostgresDatabase"
    connection: psycopg.Connection[Any]

    def __init__(
        self, database: "PostgresDatabase", connection: psycopg.Connection[Any], name: str = ""
    ) -> None:
        super().__init__(database, connection)
        self._name = name
        self._own = isinstance(connection, Connection)
        self._cursor = psycopg.Cursor(connection, row_factory=tuple_row)
        self._terms = Terms()
        self._read_only = False
        """As a demoted server makes it. A new connection may find one that takes writes."""

    def _execute(self, sql: str, params: Mapping[str, Any], *, hot: bool = False) -> Any:
        """Only `hot` statements are prepared: a kept plan would outlive the table's shape."""
        if self.database.odd_defaults and not self.in_transaction:
            with atomically(self):
                cursor = self._execute(sql, params, hot=hot)
                self._cursor = psycopg.Cursor(self.connection, row_factory=tuple_row)
            return cursor
        try:
            return self._cursor.execute(
                _translated(sql, self.database.schema),
                params,
                prepare=hot and self._own,
                binary=True,
            )
        except psycopg.Error as error:
            raise self._explain(error) from error

    def script(self, *statements: str) -> psycopg.Cursor[Any]:
        """Run statements that take no parameters, in one round trip."""
        try:
            return self._cursor.execute("; ".join(statements), prepare=False)
        except psycopg.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: psycopg.Error) -> StorageError:
        self._read_only |= error.sqlstate == READ_ONLY
        if self._terms.by_worker and error.sqlstate in (LOCK_TIMEOUT, *CONFLICTS):
            return Busy("another transaction holds a lock")
        return self.database.explain(error, lost=self.connection.closed)

    def rows(self, sql: str, /, **params: Any) -> list[Any]:
        return list(self._execute(sql, _with_arrays(params)).fetchall())

    def run(self, sql: str, /, **params: Any) -> int:
        return int(self._execute(sql, _with_arrays(params)).rowcount)

    def run_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        if len(params) == 1:
            self.run(sql, **params[0])
            return
        try:
            self._cursor.executemany(_translated(sql, self.database.schema), params)
        except psycopg.Error as error:
            raise self._explain(error) from error

    def lock(self, name: str) -> None:
        self.script(f"select pg_advisory_xact_lock({self._lock_key(name)})")

    def _lock_key(self, name: str) -> int:
        return zlib.crc32(self.database.schema.encode()) << 31 ^ zlib.crc32(name.encode())

    @property
    def in_transaction(self) -> bool:
        joined = self._terms.lent or not self.connection.autocommit
        return joined or self.connection.pgconn.transaction_status != IDLE

    def begin(self, terms: Terms) -> None:
        isolation = terms.isolation if terms.lent else "read committed"
        statements = [f"begin isolation level {isolation}" if isolation else "begin"]
        statements += [f"set local {setting}" for setting in self._settings(terms)]
        if terms.batch_of is not None:
            # Batches that have collided take turns, which is far cheaper than deadlocking.
            mode, key = "" if terms.contended else "_shared", self._lock_key(terms.batch_of)
            statements += [
                "set local lock_timeout = '2s'",
                f"select pg_advisory_xact_lock{mode}({key})",
                "set local lock_timeout = '200ms'",
            ]
        if terms.lent:
            refusal = f"{self.database.schema}.ferryq_refuse_commit()"
            statements.append(f"declare ferryq_guard cursor with hold for select {refusal}")
        self._terms = terms
        self.script(*statements)
        self._lend(terms.lent)

    def _settings(self, terms: Terms) -> list[str]:
        settings = [] if terms.lent else list(PLANNER)
        if self.database.worker and self._name:
            settings.append(f"application_name = '{self._name}{AT_WORK}'")
        if not terms.durable:
            settings.append("synchronous_commit = off")
        elif self.database.odd_defaults:
            settings.append(f"synchronous_commit = {self.database.synchronous_commit}")
        if terms.by_worker and not terms.lent:
            settings.append("lock_timeout = '1s'")
        if terms.timeout:
            # For a frozen worker, when no other is there to recover its claim.
            limit = min(int(terms.timeout * 1000) + 5000, 2**31 - 1)
            settings.append(f"idle_in_transaction_session_timeout = {limit}")
        return settings

    def _lend(self, lent: bool) -> None:
        if isinstance(self.connection, Connection):
            self.connection.lent, self.connection.tampered = lent, False
            self.connection.spare_cursors.clear()

    def intact(self) -> bool:
        connection: Any = self.connection
        return connection.pgconn.transaction_status == HEALTHY and not connection.tampered

    def commit(self) -> None:
        if self.connection.closed:
            label = self.database.label
            raise Unavailable(f"lost the connection to {label}; try again", database=label)
        if self._terms.lent:
            self.verify()
        # The guard is gone from any other transaction, so closing it proves this is the same one.
        proof = ["close ferryq_guard"] if self._terms.lent else []
        try:
            self.script(*proof, *self.notifications(), "commit")
        except StorageError as error:
            if self.connection.closed:
                raise self._commit_unknown() from error
            if self._terms.lent and error.__cause__:
                raise error.__cause__ from None  # the user's constraint, or a serialization failure
            raise
        self._ended()

    def notifications(self) -> list[str]:
        rings, self.rings = self.rings, set()
        # Hexadecimal keeps names clear of quoting and of the client's encoding.
        return [
            f"select pg_notify('{self.database.channel}', "
            f"convert_from(decode('{ring.encode().hex()}', 'hex'), 'utf8'))"
            for ring in rings
        ]

    def _commit_unknown(self) -> CommitUnknown:
        return CommitUnknown(
            f"lost the connection to {self.database.label} during a commit, which may have "
            "succeeded; give messages an id, so that sending them again is safe",
            database=self.database.label,
        )

    def rollback(self) -> None:
        self._lend(False)
        if not self.connection.closed and self.connection.pgconn.transaction_status != IDLE:
            with suppress(StorageError):
                self.script("rollback")
        self._ended()

    def _ended(self) -> None:
        self._lend(False)
        self._terms, self.rings = Terms(), set()
        self.connection.row_factory = tuple_row

    def abandon(self) -> None:
        self.abandoned = True
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self._fileno)) as line:
            line.shutdown(socket.SHUT_RDWR)
        # A server that is busy with a statement would not notice the closed socket.
        with suppress(StorageError), self.database.link() as other:
            self.database.terminate(other, self._name)

    def trouble(self, error: BaseException) -> Trouble | None:
        if not isinstance(error, psycopg.Error):
            return Trouble.OUTAGE if self.connection.closed else None
        state = error.sqlstate
        if state == READ_ONLY and not self.connection.closed:  # perhaps by the user's own choice
            default = self.connection.info.parameter_status("default_transaction_read_only")
            self._read_only = default == "on"
        if state in CONFLICTS or (state == LOCK_TIMEOUT and self._terms.batch_of is not None):
            alleged = self.intact() or error.diag.source_function in (None, "exec_stmt_raise")
            return Trouble.ALLEGED_CONFLICT if alleged else Trouble.CONFLICT
        if self.connection.closed or self._read_only or (state == DISK_FULL and not self.intact()):
            return Trouble.OUTAGE
        return None

    @property
    def _fileno(self) -> int:
        return self.connection.pgconn.socket

    def reusable(self) -> bool:
        if self.connection.closed or self._read_only:
            return False
        # All that a server has to say on an idle connection is goodbye.
        return not self._direct.has_news()

    @cached_property
    def _direct(self) -> Direct:
        return cast(Connection, self.connection).direct  # never asked of a borrowed one

    def close(self) -> None:
        psycopg.Connection.close(self.connection)

    def insert_one(self, values: dict[str, Any], revision: int | None, ring: Ring) -> int | None:
        alone = not self.in_transaction
        payload = None
        if alone:
            payload = self.database.merger.payload(ring)
        elif self._own:
            self.rings.add(ring)
        else:
            payload = ring.encode()
        if revision is not None:
            values["revision"] = revision
        if payload:
            values.update(channel=self.database.channel, payload=payload.decode())
        try:
            seq = self._insert(values, alone)
        except Unavailable as error:
            if alone and self.connection.closed:
                raise self._commit_unknown() from error
            raise
        if alone and payload is None and self.database.merger.missed_echo(ring):
            self.rings.add(ring)
            with suppress(StorageError):
                self.script(*self.notifications())
        return seq

    def _insert(self, params: dict[str, Any], alone: bool) -> int | None:
        if (
            alone
            and self._own
            and self.connection.prepare_threshold
            and not self.database.odd_defaults
        ):
            try:
                return self._lone_sends.insert(params)
            except psycopg.Error as error:
                raise self._explain(error) from error
        inserted = self._execute(insert_statement(tuple(params)), params, hot=True).fetchone()
        return int(inserted[0]) if inserted else None

    @cached_property
    def _lone_sends(self) -> LoneSends:
        return LoneSends(self._direct, self.database.schema)

    def insert_many(self, shared: dict[str, Any], columns: dict[str, Sequence[Any]]) -> None:
        names = [*shared, *columns]
        table = f"{self.database.schema}.ferryq_messages ({', '.join(names)})"
        try:
            with self._cursor.copy(f"copy {table} from stdin (format binary)") as copy:
                copy.set_types([TYPES.get(name, "text") for name in names])
                for row in zip(*map(repeat, shared.values()), *columns.values(), strict=False):
                    copy.write_row(row)
        except psycopg.Error as error:
            raise self._explain(error) from error

    def survey(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        sql = "select * from ferryq_survey(:queue, :kinds, :depth)"
        params = {"queue": queue, "kinds": kinds, "depth": depth}
        return list(starmap(Head, self._execute(sql, params, hot=True).fetchall()))

    def claim(self, claim: Claim) -> list[Row] | None:
        sql = f"""
            select {COLUMNS} from ferryq_claim(
                :token, :worker, :revision, :queue, :takes, :kinds, :limit, :byte_limit, :durable
            )
        """
        params = {**vars(claim), "takes": msgspec.json.encode(claim.takes).decode()}
        try:
            return list(starmap(Row, self._execute(sql, params, hot=True).fetchall()))
        except StorageError as error:
            if getattr(error.__cause__, "sqlstate", None) == OUTDATED:
                return None
            raise

    def acknowledge(self, seqs: list[int], claims: Collection[int]) -> int:
        sql = "select ferryq_acknowledge(:seqs, :claims)"
        params = {"seqs": _array(seqs), "claims": _array(claims)}
        return int(self._execute(sql, params, hot=True).fetchone()[0])

    def renew(self, worker: int, until: float, query: str = "", /, **params: Any) -> list[Any]:
        # Most calls find the lease fresh enough, and so write nothing.
        renewal = """
            with renewal as (
                update ferryq_workers set expires_at = :until
                where id = :renewed and expires_at < :fresh_enough
            )
        """
        fresh_enough = until - (until - self.database.now()) / 5
        params.update(renewed=worker, until=until, fresh_enough=fresh_enough)
        return self.rows(renewal + (query or "select 1"), **params)
