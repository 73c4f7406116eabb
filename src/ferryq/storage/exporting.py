"""Reading queues out whole, a page at a time. It takes no lock, and changes nothing."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from ferryq.errors import ConfigError
from ferryq.model import exports
from ferryq.model.exports import any_moment, moment
from ferryq.model.rows import Row
from ferryq.model.schedules import TIMER_PREFIX
from ferryq.model.states import State
from ferryq.storage import browsing, groups, schedules
from ferryq.storage.connection import Connection
from ferryq.storage.declarations import UNDECLARED, Declarations

PAGE = 2000


class Export:
    """Iterates over the records of some queues.

    An outcome does not tell its queue, so outcomes are included only if the export `is_whole`.
    """

    def __init__(
        self, connection: Connection, declared: Declarations, queues: list[str], *, is_whole: bool
    ) -> None:
        self._connection, self._declared = connection, declared
        self._queues, self._is_whole = queues, is_whole
        self._members: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each group that is met, how many of its members are pending or being cancelled."""
        self._awaited: set[str] = set()

    def __iter__(self) -> Iterator[exports.Record]:
        yield exports.Start(exports.VERSION, os.urandom(16).hex())
        for queue in self._queues:
            if (declared := self._declared[queue]) != UNDECLARED:
                yield exports.QueueRecord(queue, msgspec.to_builtins(declared))
        yield from self._messages()
        yield from self._groups()
        for queue in self._queues:
            yield from self._schedules(queue)
            for id, until in self._paged("moving.ids", "", queue=queue):
                yield exports.IdRecord(queue, id, moment(until))
        if self._is_whole:
            yield from self._outcomes()
        yield exports.End()

    def _paged(self, statement: str, after: object, **params: Any) -> Iterator[Any]:
        """Give all the rows of a statement, which come in the order of their first column."""
        now = self._connection.database.now()
        while rows := self._connection.fetch(statement, after=after, now=now, step=PAGE, **params):
            yield from rows
            after = rows[-1][0]

    def _messages(self) -> Iterator[exports.MessageRecord]:
        """They come in the order of sending, which is what an import must keep."""
        rows = self._paged("moving.message_sizes", 0, queues=self._queues)
        for seqs in browsing.by_size((seq, size) for seq, size, is_wanted in rows if is_wanted):
            for values in self._connection.fetch("moving.messages", seqs=seqs):
                queue, state, due_by, after_group, reason, traceback, *columns = values
                row, state = Row(*columns), State(state)
                self._note_groups(row, state, after_group)
                if row.is_cancelled:
                    continue
                shown: Any = "ready" if state is State.RUNNING else state.name.lower()
                yield exports.MessageRecord(
                    queue=queue,
                    id=row.id,
                    state=shown,
                    priority=row.priority,
                    attempts=row.attempts,
                    sent_at=moment(row.sent_at),
                    ready_at=moment(row.ready_at),
                    expires_at=any_moment(row.expires_at),
                    due_by=any_moment(due_by),
                    after_group=after_group,
                    parts=row.parts,
                    kind=row.kind,
                    tenant=row.tenant or None,
                    order_key=row.order_key,
                    reason=reason or ("unknown" if state is State.DEAD else None),
                    traceback=traceback,
                    **exports.payload(row.body, row.extras, is_session=bool(row.parts)),
                )

    def _note_groups(self, row: Row, state: State, after_group: str | None) -> None:
        if group := groups.group_of(row):
            how = "cancelled" if row.is_cancelled else "dead" if state is State.DEAD else "pending"
            self._members[group][how] += row.parts or 1
        if after_group and state is State.BLOCKED:
            self._awaited.add(after_group)

    def _groups(self) -> Iterator[exports.GroupRecord]:
        for id in sorted(self._awaited | self._members.keys()):
            counts, met = groups.counts(self._connection, id), self._members[id]
            is_split = not self._is_whole and counts.pending > met["pending"] + met["cancelled"]
            if is_split and id in self._awaited:
                raise ConfigError(
                    f"a message waits for the group {id!r}, which has members in other queues, so "
                    "it would run too soon; export those queues with it, or name none for all"
                )
            if counts.began_at:
                cancelled = counts.cancelled + met["cancelled"]
                yield exports.GroupRecord(id, counts.began_at, counts.done, counts.dead, cancelled)

    def _schedules(self, queue: str) -> Iterator[exports.ScheduleRecord]:
        if queue.startswith(TIMER_PREFIX):  # The app's code declares it.
            return
        for schedule in schedules.listed(self._connection, queue):
            fields = msgspec.structs.asdict(schedule.tick)
            fields |= exports.payload(fields.pop("body"), fields.pop("extras"), is_session=False)
            yield exports.ScheduleRecord(
                queue=queue,
                name=schedule.name,
                when=schedule.when,
                tz=schedule.tz,
                next_at=moment(schedule.due_at or 0),
                last_at=any_moment(schedule.last_at),
                last_id=schedule.last_id,
                **fields,
            )

    def _outcomes(self) -> Iterator[exports.OutcomeRecord]:
        for tokens in browsing.by_size(self._paged("moving.outcome_sizes", "")):
            rows = self._connection.fetch("moving.outcomes", tokens=tokens)
            for token, outcome, value, details, until, sent_at, ended_at in rows:
                times = moment(until), any_moment(sent_at), any_moment(ended_at)
                yield exports.OutcomeRecord(token, outcome, value, details, *times)
