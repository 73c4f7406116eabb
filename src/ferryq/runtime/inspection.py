"""Looking at what a queue or topic holds, and dealing with its dead letters."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Protocol, Unpack

from ferryq.errors import ConfigError, InvalidMessage
from ferryq.model import limits, settings
from ferryq.model.causes import Cause, DeadFilter, DeadOptions
from ferryq.model.letters import Death, Letter, letters, with_id
from ferryq.model.states import State
from ferryq.model.stats import Stats
from ferryq.runtime.runtime import Runtime
from ferryq.storage.dead_letters import Choice
from ferryq.storage.store import Store
from ferryq.storage.stored_queue import StoredQueue

STATES = {state.name.lower(): state for state in State}

Named = Iterable[str | Letter] | str | Letter


class Owner(Protocol):
    """What a queue or topic needs of the app that it belongs to."""

    runtime: Runtime

    @property
    def store(self) -> Store: ...


class Inspectable:
    """The methods by which an operator looks into a queue or a topic."""

    def __init__(self, app: Owner, name: str) -> None:
        self.app = app
        """The app that it was declared on."""
        self.name = name
        """Its name, which is the same in every process."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def stats(self) -> Stats:
        """Count the messages by state and priority, and tell what is paused or blocked."""
        with self.app.store.monitor() as monitor:
            return monitor.stats([self.name], blocked_keys=True)[self.name]

    def peek(self, limit: int | None = 20, *, state: str = "ready") -> list[Letter]:
        """List the first messages in a state, without claiming them.

        The states are "ready", "delayed", "blocked", "running" and "dead".
        """
        return list(self.browse(limit, state=state))

    def browse(self, limit: int | None = None, *, state: str = "ready") -> Iterator[Letter]:
        """Iterate over the messages in a state, as `peek` lists them, in bounded memory."""
        if state not in STATES:
            raise settings.unknown("state", state, STATES)
        rows = self._stored.browse(STATES[state], _count(limit))
        yield from islice((letter for row in rows for letter in letters(row)), limit)

    def find(self, id: str) -> Letter | None:
        """Return the message with this id, or None. A live one goes before any dead letter."""
        return next(iter(self.find_all(id)), None)

    def find_all(self, id: str) -> list[Letter]:
        """List every message with this id: the live one first, then dead letters, newest first."""
        return with_id(self._stored.find(checked_id(id)), id)

    def dead_letters(
        self, limit: int | None = None, *, newest_first: bool = False, **filter: Unpack[DeadOptions]
    ) -> list[Letter]:
        """List the messages that were given up on and match the filter, the oldest first."""
        return list(
            islice(self.browse_dead(limit, newest_first=newest_first, **filter), _count(limit))
        )

    def browse_dead(
        self,
        limit: int | None = None,
        *,
        newest_first: bool = True,
        after: Letter | str | None = None,
        **filter: Unpack[DeadOptions],
    ) -> Iterator[Letter]:
        """Iterate over the dead letters that match the filter, newest first, in bounded memory.

        For the next page, give the last letter of this one, or its key, as `after`. A session
        counts in full, and is never cut short by `limit`.
        """
        start = after and Death.parse(after.key if isinstance(after, Letter) else after)
        rows = self._stored.dead_letters.listed(
            self._filter(filter), _count(limit), newest_first=newest_first, after=start or None
        )
        given = 0
        for row in rows:
            if limit is not None and given >= limit:
                return
            yield from letters(row)
            given += row.row.parts or 1

    def dead_causes(self, limit: int | None = None, **filter: Unpack[DeadOptions]) -> list[Cause]:
        """Group the dead letters that match the filter by their causes, the largest first."""
        return self._stored.dead_letters.summary(self._filter(filter), _count(limit)).causes

    def retry_dead(self, ids: Named | None = None, **filter: Unpack[DeadOptions]) -> int:
        """Give dead letters a fresh set of attempts, and return how many.

        They are chosen as for `purge_dead`.
        """
        return self._stored.dead_letters.retry(self._choice(ids, filter))

    def purge_dead(self, ids: Named | None = None, **filter: Unpack[DeadOptions]) -> int:
        """Delete the dead letters that are named, or match the filter, and return how many.

        With neither, it deletes all. An id names every dead letter that has it. A `Letter` names
        itself alone, and nothing once it has been retried. A session goes as a whole.
        """
        return self._stored.dead_letters.purge(self._choice(ids, filter))

    @property
    def _stored(self) -> StoredQueue:
        return self.app.store.queue(self.name)

    def _filter(self, options: Mapping[str, Any]) -> DeadFilter:
        return DeadFilter.of(options, self.app.store.database.now())

    def _choice(self, named: Named | None, options: Mapping[str, Any]) -> Choice:
        matching = self._filter(options)
        if named is None:
            return matching
        if matching != DeadFilter():
            raise ConfigError("name the dead letters or give a filter, not both")
        return [
            Death.parse(each.key) if isinstance(each, Letter) else checked_id(each)
            for each in ([named] if isinstance(named, str | Letter) else named)
        ]


def checked_id(id: str) -> str:
    """Return a message's id, unless no message could have it."""
    return limits.checked_name(id, "id", InvalidMessage)


def _count(limit: int | None) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise ConfigError(f"limit must be a count of messages, or None for all, not {limit!r:.60}")
    return limit
