"""A connection from the pool, for as long as one caller holds it.

Every statement goes through the pipeline, so BEGIN, settings and resets need no round trip.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from ferryq.errors import FerryqError, StorageError, TransactionError, Unavailable
from ferryq.storage.connection import CurrentTransaction, atomically
from ferryq.storage.errors import Busy, TransientError, ended_by_user, transaction_ended
from ferryq.storage.options import OWN, TransactionOptions
from ferryq.storage.postgres.admission import Exhausted, Use
from ferryq.storage.postgres.connection import PooledDatabase, PostgresConnection
from ferryq.storage.postgres.errors import (
    CANCELLED,
    CONFLICTS,
    DISK_FULL,
    LOCK_TIMEOUT,
    NO_CURSOR,
    READ_ONLY,
)
from ferryq.storage.postgres.guard import Guard
from ferryq.storage.postgres.opening import opening
from ferryq.storage.postgres.pipeline import Answer, Statement
from ferryq.storage.postgres.tx import Tx
from ferryq.storage.postgres.values import Result

READ_ONLY_MODES = ("default_transaction_read_only", "in_hot_standby")
NOTHING = Result([], 0)


class PooledConnection(PostgresConnection):
    """One of Ferryq's own connections."""

    own = True

    def __init__(self, database: PooledDatabase, use: Use) -> None:
        super().__init__(database, None)
        self._options = OWN
        self._guard: Guard | None = None
        self._round_trip_seconds = 0.0
        self._check_out(use)

    def _check_out(self, use: Use) -> None:
        self.place, self.session = self.database.check_out(use)
        self.driver = self.session.driver
        self.name = f"ferryq {self.database.worker} {self.session.token}"
        # The comment shows in pg_stat_activity whose statement it is, even behind a pooler.
        self._comment = f"/* {self.name} */ ".encode()

    @property
    def is_held(self) -> bool:
        """Whether it has not yet gone back to the pool, where it may be another caller's."""
        return self.database.admission.holds(self.place)

    # Statements

    def execute(
        self, sql: str, params: Mapping[str, Any], *, hot: bool = False, later: bool = False
    ) -> Result:
        session, guard = self.session, self._guard
        if session.odd_defaults and not self.in_transaction:
            with atomically(self):
                return self.execute(sql, params, hot=hot)
        try:
            statement = session.values.bind(self._comment, sql, params)
            prepared = session.prepared if hot else None
            if not guard:
                answer = session.pipeline.send(statement, prepared, binary=True)
                self._sync()
            else:
                with self.sending:
                    pipelined = later and guard.pipelining
                    with guard.own_settings(replayable=pipelined):
                        if pipelined:
                            guard.write(statement, sql, prepared)
                            return NOTHING
                        call = guard.first_call_to_come if later else None
                        answer = session.pipeline.send(statement, prepared, binary=True, call=call)
                    if later and guard.call is None:
                        return NOTHING  # It travels with the first call, or with the commit.
                    guard.sync()
        except psycopg.Error as error:
            raise self.explain(error) from error
        assert answer.result
        return session.values.load(answer.result)

    def ask_later(self, name: str, /, **params: Any) -> Callable[[], bool]:
        guard, session, sql = self._guard, self.session, self._named(name)
        assert guard
        with self.sending, self._explaining(), guard.own_settings(replayable=True):
            statement = session.values.bind(self._comment, sql, params)
            answer = guard.write(statement, sql, session.prepared)

        def gave_rows() -> bool:
            if answer.result is None:
                with self.sending, self._explaining():
                    if self._guard is guard:
                        guard.sync()
            if answer.result is None:
                raise transaction_ended()
            return answer.result.ntuples > 0

        return gave_rows

    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        session = self.session
        with self._exchange(wait=not self._guard or self._guard.call is not None):
            for statement in [session.values.bind(self._comment, sql, each) for each in params]:
                session.pipeline.send(statement, session.prepared if params[1:] else None)

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor[Any]]:
        with self._exchange():
            self._sync()
            yield psycopg.Cursor(self.driver, row_factory=tuple_row)

    @contextmanager
    def _exchange(self, *, wait: bool = True) -> Iterator[None]:
        """Run what the block queues under Ferryq's own settings, now or with the commit."""
        with self.sending, self._explaining():
            with self._guard.own_settings() if self._guard else nullcontext():
                yield
            if wait:
                self._sync()

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        guard = self._guard
        if guard:
            guard.admit()  # A rollback to the savepoint must not undo a reset.
            guard.savepoints += 1
        try:
            self._run("savepoint ferryq")
            try:
                yield
            except BaseException:
                with suppress(FerryqError):
                    self._run("rollback to savepoint ferryq", "release savepoint ferryq")
                raise
            self._run("release savepoint ferryq")
        finally:
            if guard:
                guard.savepoints -= 1

    @property
    def pipelining(self) -> bool:
        return bool(self._guard and self._guard.pipelining)

    @property
    def round_trip_seconds(self) -> float:
        return self._guard.round_trip_seconds if self._guard else self._round_trip_seconds

    def _queue(self, sql: str, call: int | None = None) -> Answer:
        return self.session.send(Statement(self._comment + sql.encode()), call)

    def _run(self, *commands: str) -> None:
        with self.sending, self._explaining():
            for command in commands:
                self._queue(command)
            self._sync()

    def _sync(self) -> None:
        if self._guard:
            self._guard.sync()
        elif self.session.pipeline.pending and (failure := self.session.pipeline.sync()):
            raise failure.error

    # Transactions

    @property
    def in_transaction(self) -> bool:
        return bool(self._guard or (not self.session.is_idle() and self.is_held))

    def begin(self, options: TransactionOptions, /) -> None:
        self.failed_call, self.altered = None, False
        if options.guarded:
            self._take_place_for(Use.BATCH if options.by_worker else Use.TRANSACTION)
        name = self.name if self.database.worker else ""
        turn = 0 if options.batch_of is None else self._lock_key(options.batch_of)
        begin, configure, settings = opening(options, self.session, name, turn)
        self._options, call = options, 0 if options.pipelined else None
        if options.guarded:
            self._guard = Guard(self.session, settings, options)
        with self._explaining():
            self._queue(begin, call)
            self.session.backend = self._queue(configure, call)
            if self.session.pooled:
                self.session.pipeline.ask_for_answers()
            if options.guarded:
                # Any commit but Ferryq's, which closes this cursor first, runs it and fails.
                refusal = f"{self.database.schema}.ferryq_refuse_commit()"
                self._queue(f"declare ferryq_guard cursor with hold for select {refusal}", call)
                if not options.pipelined:
                    self._sync()

    def _take_place_for(self, use: Use) -> None:
        if self.database.admission.change_use(self.place, use):
            return
        # Waiting with a connection in hand would keep it from the worker's own statements.
        self.database.check_in(self.place, self.session)
        try:
            self._check_out(use)
        except Exhausted as error:
            raise Busy(*error.args) from None
        self.run_on_connect()

    def run_on_connect(self) -> None:
        """Call the `on_connect` functions that this connection has not yet been given to."""
        session, functions = self.session, self.database.options.on_connect
        if session.setup.functions_run == len(functions):
            return
        session.spoiled = True  # until they have all succeeded
        with self._explaining():
            self._run("begin")
            session.setup.run(functions)
            self._queue("commit")
            session.clean(self.database.schema)
            self._sync()
        session.spoiled = False

    def _open_tx(self, current: CurrentTransaction) -> Tx:
        assert self._guard
        self._guard.enter()
        tx = Tx.of(self.session.setup.attributes)
        tx.guard, tx.lock = self._guard, self.sending  # type: ignore[assignment]
        return tx

    def _close_tx(self) -> None:
        self.tx.guard.exit()
        self.altered = self.tx.guard.altered

    def intact(self) -> bool:
        return bool(self._guard and self._guard.intact())

    def verify(self) -> None:
        if self._guard and self._guard.failure and not self.abandoned:
            self._guard.check_not_void()
        super().verify()

    def commit(self) -> None:
        self._commit(self._queue_cleaning)

    def commit_and_fetch(self, name: str, /, **params: Any) -> list[Any] | None:
        session, answers = self.session, []
        statement = session.values.bind(self._comment, self._named(name), self._bound(params))

        def queue_rest() -> None:
            # The cleaning commits first, so that a failure of the statement cannot undo it.
            self._queue("begin isolation level read committed")
            self._queue_cleaning()
            self._queue("commit and chain")
            answers.append(session.pipeline.send(statement, session.prepared, binary=True))
            answers.append(self._queue("commit"))

        self._commit(queue_rest)
        results = [answer.result for answer in answers if answer.result]
        return session.values.load(results[0]).rows if len(results) == 2 else None

    def _queue_cleaning(self) -> None:
        if self._guard and self._guard.used:
            self.session.clean(self.database.schema)

    def _commit(self, queue_rest: Callable[[], None]) -> None:
        """Commit, with more statements behind it, whose failure only spoils the connection."""
        if self.driver.closed:
            label = self.database.label
            raise Unavailable(f"lost the connection to {label}; try again", database=label)
        guard, closed, committed = self._guard, None, None
        if guard:
            self.verify()
        try:
            if guard:
                guard.before_commit()
                closed = self._queue("close ferryq_guard")  # which proves it the same transaction
            if self.notifications:
                self.session.pipeline.send(Statement(self._take_notifications().encode()))
            if guard and guard.used and self.session.pooled:
                # After a failed commit the pooler would take the session before it was cleaned.
                self._queue("set constraints all immediate")
            committed = self._queue("commit")
            queue_rest()
            self._sync()
        except psycopg.Error as error:
            if committed and committed.result:
                self.session.spoiled = True
            elif self.driver.closed:
                raise self.commit_unknown() from error
            elif closed and closed.result:
                raise  # It is the user's constraint, or a serialization failure.
            else:
                raise self.explain(error) from error
        self._ended()

    def rollback(self) -> None:
        guard, session = self._guard, self.session
        if not self.is_held:
            return
        if guard:
            guard.drain()
        try:
            if session.pipeline.pending:
                session.pipeline.sync()
            if not self.driver.closed:
                self._roll_back(clean=bool(guard and guard.used))
        except psycopg.Error:
            session.close()
        self._ended()

    def _roll_back(self, *, clean: bool) -> None:
        session = self.session
        if not session.is_idle():
            session.pipeline.send(Statement(b"rollback"))
        if clean:
            session.clean(self.database.schema)
        if session.pipeline.pending and session.pipeline.sync():
            session.spoiled = True

    def _ended(self) -> None:
        self._failed_call, self._round_trip_seconds = self.failed_call, self.round_trip_seconds
        self._guard, self._options, self.session.backend = None, OWN, None
        self.notifications = set()

    @property
    def failed_call(self) -> int | None:
        guard = self._guard
        return guard.failure.call if guard and guard.failure else self._failed_call

    @failed_call.setter
    def failed_call(self, call: int | None) -> None:
        self._failed_call = call

    def abort(self) -> None:
        self.abandoned = True
        if guard := self._guard:
            guard.aborted = True
        if self.is_held:
            self.session.spoiled = True
            self.session.driver.cut()
            # A server that is busy with a statement would not notice the closed socket.
            with suppress(StorageError), self.database.connection() as other:
                other.fetch("database.terminate", name=self.name)

    def reusable(self) -> bool:
        return self.session.is_reusable()

    def close(self) -> None:
        if self.is_held:
            self.session.close()

    # Errors

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self.explain(error) from error

    def explain(self, error: psycopg.Error) -> FerryqError:
        state, guard = error.sqlstate, self._guard
        if guard and guard.fired and not guard.fired.result and not self.driver.closed:
            raise error  # It is the user's constraint.
        if guard and state == NO_CURSOR:
            return ended_by_user("CLOSE ALL is not allowed")
        if state == READ_ONLY and not self._is_demoted():
            return TransactionError("Ferryq cannot write in a transaction that was made read-only")
        by_worker = self._options.by_worker or self.database.worker
        if by_worker and state in (LOCK_TIMEOUT, CANCELLED, *CONFLICTS):
            return Busy("another transaction holds a lock")
        return super().explain(error)

    def _is_demoted(self) -> bool:
        """Tell whether a refused write was the server's choice, and if so drop the connection."""
        if not self.driver.closed:
            modes = map(self.driver.info.parameter_status, READ_ONLY_MODES)
            self.session.spoiled |= not (self._guard and self._guard.used) or "on" in modes
        return self.session.spoiled

    def classify(self, error: BaseException) -> TransientError | None:
        if self.driver.closed:
            return TransientError.OUTAGE
        if not isinstance(error, psycopg.Error):
            return None
        state = error.sqlstate
        if state in CONFLICTS or (state == LOCK_TIMEOUT and self._options.batch_of is not None):
            alleged = self.intact() or error.diag.source_function in (None, "exec_stmt_raise")
            return TransientError.ALLEGED_CONFLICT if alleged else TransientError.CONFLICT
        if (state == READ_ONLY and self._is_demoted()) or (
            state == DISK_FULL and not self.intact()
        ):
            return TransientError.OUTAGE
        return None
