"""What queues and topics share: sending to them, and their dead letters."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from ferryq import config, hooks, limits, stats
from ferryq.errors import ConfigError, InvalidMessage
from ferryq.letters import Letter, letters
from ferryq.outgoing import SendOptions, all_drafted, drafted, with_options
from ferryq.session import Session
from ferryq.stats import Stats
from ferryq.storage import browsing, editing
from ferryq.storage.rows import Draft, State, with_extras
from ferryq.storage.spool import Spool

if TYPE_CHECKING:
    from ferryq.app import App
    from ferryq.request import Request

STATES = {state.name.lower(): state for state in State}


class Sent(NamedTuple):
    sent: int
    duplicates: int


class Destination:
    def __init__(self, app: "App", name: str) -> None:
        self.app = app
        self.name = name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def send(self, body: Any, *, tx: Any = None, **options: Unpack[SendOptions]) -> str:
        """Send one message, and give its id once it is durable or, with `tx`, written there."""
        return self._send(drafted(body, options), tx)

    async def asend(self, body: Any, *, tx: Any = None, **options: Unpack[SendOptions]) -> str:
        """`send`, without blocking the event loop."""
        draft, store = drafted(body, options), self.app.store
        if tx is None and (off_loop := self.app.hooks.off_loop):
            return await off_loop(partial(self._send, draft, None))
        if tx is not None or store.database.current():
            return await hooks.joining(tx, partial(self._send, draft))
        if not self.app.hooks.tracer and store.may_group(draft):
            return await store.grouping.send(self.name, draft)
        import asyncio

        return await asyncio.to_thread(self._send, draft, None)

    def send_many(
        self, items: Iterable[Any], *, tx: Any = None, **options: Unpack[SendOptions]
    ) -> Sent:
        """Send bodies or `Outgoing` items: all of them or none, in bounded memory."""
        drafts = all_drafted(items, with_options(Draft(b""), options))
        store, tracer = self.app.store, self.app.hooks.tracer

        def write(drafts: Iterable[Draft]) -> Sent:
            with Spool(drafts) as spool:
                return Sent(*store.send_many(self.name, spool, hooks.driver_connection(tx)))

        return tracer.send_many(self.name, drafts, write) if tracer else write(drafts)

    def session(self, name: str, *, tx: Any = None, **options: Unpack[SendOptions]) -> Session:
        """Messages that are sent together, go to one consumer in order, and commit as one."""
        name = limits.checked_name(name, "a session's name", InvalidMessage)
        return Session(
            with_options(Draft(b""), options),
            lambda draft: self._send(with_extras(draft, session=name), tx),
        )

    def request(self, body: Any, *, tx: Any = None, **options: Unpack[SendOptions]) -> "Request":
        """Send a message whose handler's return value can be waited for."""
        from ferryq.request import Request

        draft = drafted(body, options)
        # A repeat of an id is dropped, and so must find the reply to the first.
        seed = f"{self.name}\0{draft.id}".encode() if draft.id else os.urandom(16)
        token = hashlib.sha256(seed).hexdigest()[:32]
        id = self._send(with_extras(draft, reply_to=token), tx)
        return Request(id, token, self.app.replies)

    def _send(self, draft: Draft, tx: Any) -> str:
        if tx is not None:
            tx = hooks.driver_connection(tx)
        if tracer := self.app.hooks.tracer:
            return tracer.send(self.name, draft, partial(self.app.store.send, self.name, tx=tx))
        return self.app.store.send(self.name, draft, tx)

    def stats(self) -> Stats:
        with self.app.store.reading() as link:
            return stats.read(self.app.store, link, [self.name])[self.name]

    def peek(self, limit: int | None = 20, *, state: str = "ready") -> list[Letter]:
        """The first messages in a state, without claiming them."""
        return list(self.browse(limit, state=state))

    def browse(self, limit: int | None = None, *, state: str = "ready") -> Iterator[Letter]:
        """`peek`, read a page at a time."""
        if state not in STATES:
            raise config.unknown("state", state, STATES)
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ConfigError(
                f"limit must be a count of messages, or None for all, not {limit!r:.60}"
            )
        if state in ("ready", "running"):
            self.app.store.require("peek")
        with self.app.store.reading() as link:
            rows = browsing.listed(link, self.name, STATES[state], limit)
            yield from islice((letter for row in rows for letter in letters(row)), limit)

    def find(self, id: str) -> Letter | None:
        """The message with this id, in whatever state."""
        with self.app.store.reading() as link:
            rows = browsing.find(link, self.name, checked_id(id), locked=False)
        if not rows:
            self.app.store.require("find")
        found = [letter for row in rows for letter in letters(row)]
        return next((letter for letter in found if letter.id == id), found[0] if found else None)

    def dead_letters(self, limit: int | None = None) -> list[Letter]:
        """The oldest first."""
        return self.peek(limit, state="dead")

    def retry_dead(self, ids: Iterable[str] | None = None) -> int:
        """Give these dead letters, or all, a fresh set of attempts. Gives how many."""
        store = self.app.store
        with store.writing() as link:
            return editing.redrive(link, store.catalog.current(link), self.name, _ids(ids))

    def purge_dead(self, ids: Iterable[str] | None = None) -> int:
        """Delete these dead letters, or all. Gives how many."""
        with self.app.store.writing() as link:
            return editing.purge(link, self.name, _ids(ids))


def checked_id(id: str) -> str:
    return limits.checked_name(id, "id", InvalidMessage)


def _ids(ids: Iterable[str] | None) -> list[str] | None:
    return None if ids is None else [*map(checked_id, [ids] if isinstance(ids, str) else ids)]
