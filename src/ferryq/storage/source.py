"""Where one worker's messages come from, and how it settles them.

This is the seam between a worker and its messages. Here they are rows in the same database in
which the handlers' transactions run; a broker's source overrides what differs.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec

from ferryq.errors import StorageError
from ferryq.policy.lanes import Head, Take
from ferryq.policy.retry import RUNNING_ALONE
from ferryq.policy.sizing import MOST_AHEAD
from ferryq.storage import counting, order_keys, replies, settlement, upkeep
from ferryq.storage.database import Database
from ferryq.storage.link import WORKERS, Busy, Claim, ClaimLost, Kinds, Link, Terms
from ferryq.storage.rings import Bell, Ring
from ferryq.storage.rows import Reply, Row, Setback

CLAIMS_PER_WORKER = 2**32
AGED_TENANTS = 200
UNSYNCED = Terms(by_worker=True, durable=False)

NEXT_TENANT = """(
    select tenant from ferryq_messages
    where state = 0 and queue = :queue and priority = :priority and tenant {} {{of_kinds}}
    order by tenant limit 1
)"""
TENANTS = f"""
    with recursive turn (name, place) as (
        select {NEXT_TENANT.format(">= :first")}, 1
        union all
        select {NEXT_TENANT.format("> turn.name")}, place + 1 from turn
        where name is not null and place < :most
    )
    select name from turn where name is not null order by place
"""


class Outdated(StorageError):
    """The worker must register again, or read the declarations again, before it claims."""


@dataclass(frozen=True)
class Interest:
    """What a worker takes of one queue, for a source that must receive before it is asked."""

    kinds: Kinds
    at_once: int
    """How many messages its slots can be working on."""
    priorities: Callable[[], frozenset[int]]
    """Those that it serves just now."""


@dataclass
class Outcomes:
    """How some claimed rows of one queue ended, outside a batch's own commit."""

    handled: list[Row] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    setbacks: list[Setback] = field(default_factory=list)
    released: list[Row] = field(default_factory=list)


def by_queue() -> defaultdict[str, Outcomes]:
    return defaultdict(Outcomes)


class Source:
    def __init__(self, database: Database, lease: float) -> None:
        self.database, self.lease = database, lease
        self.worker = database.worker = 1 + int.from_bytes(os.urandom(4)) % (2**31 - 2)
        self.revision = 0
        """That of the declarations which the worker is following."""
        self.rung: Callable[[set[Ring]], None] = lambda _: None
        """Told of this worker's own rings, which its bell may bring late or not at all."""
        self.interests: Mapping[str, Interest] = {}
        self._numbers = count()
        self._doubtful: list[int] = []

    @contextmanager
    def transaction(self, terms: Terms = WORKERS) -> Iterator[Link]:
        with self.database.transaction(terms) as link:
            yield link
            rings = set(link.rings)
        self.rung(rings)

    # Membership

    def join(self, details: Mapping[str, Any]) -> None:
        with self.transaction(UNSYNCED if self.database.single_writer else WORKERS) as link:
            link.run(
                "insert into ferryq_workers values (:id, :until, :details) "
                "on conflict (id) do nothing",
                id=self.worker,
                until=self.database.now() + self.lease,
                details=msgspec.json.encode(details).decode(),
            )

    def describe(self, details: Mapping[str, Any]) -> None:
        with self.transaction(UNSYNCED) as link:
            sql = "update ferryq_workers set details = :details where id = :id"
            link.run(sql, id=self.worker, details=msgspec.json.encode(details).decode())

    def listen(self) -> Bell:
        return self.database.listen()

    def pulse(self, queues: list[str]) -> upkeep.Pulse:
        """Renew the lease, and look for whatever a ring may have failed to tell."""
        with self.database.link() as link:
            pulse = upkeep.pulse(link, self.worker, self.database.now() + self.lease, queues)
        while self._doubtful:
            with self.transaction() as link:
                settlement.release_claims(link, *[self._doubtful[-1]] * 2, lapsed=False)
            self._doubtful.pop()
        return pulse

    def lapsed_workers(self) -> list[int]:
        now = self.database.now()
        with self.database.link() as link:
            sql = "select id, expires_at from ferryq_workers where id <> :me and expires_at < :now"
            rows = link.rows(sql, me=self.worker, now=now)
        return [worker for worker, end in rows if self.database.lease_end(worker, end) < now]

    def recover(self, worker: int) -> int:
        """Take back a lapsed worker's messages, and count them."""
        with self.database.link() as link:
            self.database.evict(link, worker)
        return self._dismiss(worker, lapsed=True)

    def leave(self) -> None:
        self._dismiss(self.worker, lapsed=False)
        with self.database.link() as link:
            self.database.evict(link, self.worker)

    def _dismiss(self, worker: int, *, lapsed: bool) -> int:
        first = worker * CLAIMS_PER_WORKER
        with self.transaction() as link:
            if not link.run("delete from ferryq_workers where id = :id", id=worker):
                return 0
            return settlement.release_claims(
                link, first, first + CLAIMS_PER_WORKER - 1, lapsed=lapsed
            )

    def close(self) -> None:
        self.database.close()

    # Claiming

    def survey(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        with self.database.link() as link:
            link.catch_up()
            return link.survey(queue, kinds, depth)

    def tenants(self, queue: str, kinds: Kinds, priority: int, first: str, most: int) -> list[str]:
        sql = TENANTS.format(of_kinds="" if kinds is None else "and kind in :kinds")
        with self.database.link() as link:
            params = {"priority": priority, "first": first, "most": most, "kinds": kinds}
            return [name for (name,) in link.rows(sql, queue=queue, **params)]

    def oldest(self, queue: str, priority: int) -> float | None:
        """When the longest-waiting of the tenants' first messages became ready."""
        with self.database.link() as link:
            since: float | None = link.value(
                counting.OLDEST_OF_TENANTS, queue=queue, level=priority, most=AGED_TENANTS
            )
        return since

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        """Up to `limit` rows, stopping once their bodies fill `room` bytes."""
        token = self._new_token()
        claim = Claim(token, self.worker, self.revision, queue, takes, kinds, limit, room, durable)
        with self.database.link() as link, self._doubting(token):
            rows = link.claim(claim)
        if rows is None:
            raise Outdated
        return rows

    def _new_token(self) -> int:
        return self.worker * CLAIMS_PER_WORKER + next(self._numbers) % CLAIMS_PER_WORKER

    def claim_successors(
        self,
        queue: str,
        heads: list[Row],
        each: int,
        may_follow: Callable[[order_keys.Successor], bool],
    ) -> list[Row]:
        with self._doubting(heads[0].claim), self.transaction(UNSYNCED) as link:
            return order_keys.claim_successors(link, queue, heads, each, may_follow)

    @contextmanager
    def _doubting(self, token: int) -> Iterator[None]:
        """A claim may have committed although its answer never came."""
        try:
            yield
        except Busy:
            raise
        except StorageError:
            self._doubtful.append(token)
            raise

    def advance(self, queue: str) -> float | None:
        """Make ready what has waited for its time or its turn. Gives when to do so next."""
        with self.database.link() as link:
            link.catch_up()
            due, has_turns = upkeep.outlook(link, queue)
        is_due = due is not None and due <= self.database.now()
        if is_due or has_turns:
            with self.transaction(UNSYNCED) as link:
                if is_due:
                    upkeep.promote(link, queue)
                if has_turns and order_keys.admit(link, queue):
                    return self.database.now()
                due, _ = upkeep.outlook(link, queue) if is_due else (due, False)
        return due

    def most_ahead(self, queue: str) -> int:
        """How many rows may be claimed beyond those that can start."""
        return MOST_AHEAD

    def claimable(self, queue: str, wanted: int) -> int:
        """How many of the wanted rows may be claimed until some of those held are settled."""
        return wanted

    def exhausted(self) -> bool:
        """Before a drain ends: whether nothing is on its way that no survey could see."""
        return True

    def mark_alone(self, queue: str, row: Row) -> None:
        """Record that a death from here on is this message's doing."""
        self._update(row, "suspicion", RUNNING_ALONE)

    def save_extras(self, queue: str, row: Row) -> None:
        self._update(row, "extras", row.extras)

    def _update(self, row: Row, column: str, value: object) -> None:
        sql = f"update ferryq_messages set {column} = :value where seq = :seq and claim = :claim"
        with self.database.transaction() as link:
            link.run(sql, value=value, seq=row.seq, claim=row.claim)

    # Settling

    def unhandled(self, link: Link, queue: str, rows: list[Row]) -> list[Row]:
        """Inside a batch's transaction, before its handlers: the rows that they must be given."""
        return rows

    def record(self, link: Link, queue: str, rows: list[Row], answers: list[Reply]) -> None:
        """Inside a batch's transaction, after its handlers."""
        if not settlement.acknowledge(link, queue, rows):
            raise ClaimLost("another worker has taken over a message of this batch")
        replies.store(link, answers)

    def confirm(self, queue: str, rows: list[Row]) -> None:
        """After a batch's commit."""

    def settle(self, outcomes: Mapping[str, Outcomes]) -> None:
        """Safe to repeat after any failure."""
        # A release that a server's crash undid would leave rows claimed by a worker that lives on.
        durable = not self.database.single_writer or any(
            each.handled or each.setbacks for each in outcomes.values()
        )
        with self.transaction(WORKERS if durable else UNSYNCED) as link:
            for queue, each in outcomes.items():
                if each.handled:
                    settlement.acknowledge(link, queue, each.handled)
                    replies.store(link, each.replies)
                if each.setbacks:
                    settlement.set_back(link, queue, each.setbacks)
                if each.released:
                    settlement.release(link, queue, each.released)
