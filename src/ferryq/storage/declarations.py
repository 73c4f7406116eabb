"""What every process must agree on, and so is stored: rules, subscriptions, pauses, targets."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from ferryq.errors import ConfigError
from ferryq.policy import priority
from ferryq.storage import workers
from ferryq.storage.database import atomically
from ferryq.storage.link import Link
from ferryq.storage.rings import Ring

if TYPE_CHECKING:
    from ferryq.policy.filters import Router


class Declared(msgspec.Struct, omit_defaults=True, frozen=True):
    """What is stored about one queue, topic or subscription."""

    priority_rules: dict[str, int] = {}
    dedupe_window: float = 600.0
    targets: dict[str, float] = {}
    paused: frozenset[int] = frozenset()
    is_topic: bool = False
    unmatched: str = "dead_letter"
    topic: str | None = None
    filter: str | dict[str, Any] | None = None
    # These three matter only with a broker.
    levels: dict[str, int] = {}
    receipt_window: float = 7 * 24 * 3600.0
    provisioned: str = ""
    """A fingerprint of what is on the broker or, for a subscription, its levels there."""


SENT_TOO_SOON = """
    update ferryq_messages set state = 4, claim = null, expires_at = null,
        reason = 'it was sent before the topic was declared'
    where queue = :name
"""

log = logging.getLogger("ferryq")

UNDECLARED = Declared()
Change = Callable[[Declared], Declared | None]
_decode = msgspec.json.Decoder(Declared).decode


class Declarations:
    """All that was declared as of one revision."""

    def __init__(self, revision: int, declared: dict[str, Declared]) -> None:
        self.revision, self.declared = revision, declared

    def __getitem__(self, name: str) -> Declared:
        return self.declared.get(name, UNDECLARED)

    @cached_property
    def subscriptions(self) -> dict[str, "Router[str]"]:
        """For each topic, what finds the subscriptions that a message goes to."""
        routes: dict[str, list[Any]] = {n: [] for n, it in self.declared.items() if it.is_topic}
        for name, it in self.declared.items():
            if it.topic in routes:
                routes[it.topic].append((it.filter, name))
        return {topic: _router(filters) for topic, filters in routes.items()}

    @cached_property
    def rules(self) -> dict[str, "Router[int]"]:
        return {
            name: _router([*it.priority_rules.items()])
            for name, it in self.declared.items()
            if it.priority_rules
        }

    def priority(
        self, queue: str, properties: Mapping[str, Any], kind: str | None, id: str | None
    ) -> int:
        """The priority of a message whose sender gave none."""
        rules = self.rules.get(queue)
        matches = rules.match(properties, kind, id) if rules else None
        return max(matches) if matches else priority.from_properties(properties)


def _router(routes: list[Any]) -> "Router[Any]":
    from ferryq.policy.filters import Router

    return Router(routes)


class Catalog:
    """One process's view of the declarations, and those that it has yet to store."""

    def __init__(self) -> None:
        self._cached: Declarations | None = None
        self._pending: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def declare(self, name: str, fields: dict[str, Any]) -> None:
        if fields:
            with self._lock:
                self._pending = self._pending | {name: self._pending.get(name, {}) | fields}

    def cached(self, link: Link) -> Declarations:
        """A copy that may be old, for a statement that checks the revision itself."""
        return self._cached if self._cached and not self._pending else self.current(link)

    def current(self, link: Link) -> Declarations:
        if self._pending:
            self.flush(link)
        revision = link.value("select revision from ferryq_meta")
        if not (cached := self._cached) or cached.revision != revision:
            with link.database.beside(link) as own:
                self._cached = cached = _read(own)
        return cached

    def flush(self, link: Link) -> None:
        if not (pending := self._pending):
            return
        with link.database.beside(link) as own:
            stored = _read(own)
            changes = {
                name: _setting(fields)
                for name, fields in pending.items()
                if _setting(fields)(stored[name]) != stored[name]
            }
            if changes:
                change(own, changes)
            may_roll_back = own.in_transaction
        with self._lock:
            if self._pending is pending and not may_roll_back:
                self._pending = {}
        self._cached = None


def _setting(fields: dict[str, Any]) -> Change:
    return lambda declared: msgspec.structs.replace(declared, **fields)


def _read(link: Link) -> Declarations:
    rows = link.rows(
        "select revision, name, declared from ferryq_meta "
        "left join ferryq_declarations on true order by name"
    )
    return Declarations(rows[0][0], {name: _decode(text) for _, name, text in rows if name})


def change(link: Link, changes: Mapping[str, Change]) -> None:
    """Rewrite what is declared under each name. A change that gives None removes it."""
    with atomically(link):
        # Random, because a counter could repeat a value that a rolled-back change had used.
        link.run("update ferryq_meta set revision = :new", new=int.from_bytes(os.urandom(7)))
        stored = _read(link)
        for name, rewrite in changes.items():
            declared = rewrite(stored[name]) or UNDECLARED
            if declared.is_topic and not stored[name].is_topic:
                _become_topic(link, name)
            link.run("delete from ferryq_declarations where name = :name", name=name)
            if declared != UNDECLARED:
                text = msgspec.json.encode(declared).decode()
                link.run("insert into ferryq_declarations values (:n, :text)", n=name, text=text)
        link.rings.add(Ring("declarations"))


def _become_topic(link: Link, name: str) -> None:
    """A sender that started first has taken the name for a queue's, and no handler will come."""
    if any(name in pool["queues"] for worker in workers.live(link) for pool in worker["pools"]):
        raise ConfigError(
            f"{name!r} is a queue that a worker serves, so it cannot become a topic; "
            "stop that worker first, or give the topic another name"
        )
    # One for each index that such a message could be in.
    places = ("state = 0", "state not in (0, 1) and state <> 4", "claim > -1")
    if count := sum(link.run(f"{SENT_TOO_SOON} and {place}", name=name) for place in places):
        log.warning(
            "%s: %d messages that were sent before it became a topic are its dead letters; "
            "retry them to route them",
            name,
            count,
        )
    link.run("delete from ferryq_turns where queue = :name", name=name)
