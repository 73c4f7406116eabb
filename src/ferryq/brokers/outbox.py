"""The outbox: sends that commit with a transaction, and are then relayed to the broker.

Each is a row of a reserved queue, with its destination for a tenant, its stamp for extras and, if
that is a topic, its subscriptions for a kind. So a relay that is repeated publishes the same token.
A relay leases the head of a line by moving its `ready_at`. That keeps the line in order, and holds
no lock while the broker is being waited for.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ferryq.brokers import addressing
from ferryq.brokers.addressing import Addressed
from ferryq.brokers.base import Broker, NotProvisioned
from ferryq.brokers.declared import OUTBOX, layout_of
from ferryq.brokers.envelope import STAMP, Envelope, from_stamp
from ferryq.errors import CommitUnknown, FerryqError, InvalidMessage, Unavailable
from ferryq.limits import MIB
from ferryq.policy.priority import HIGHEST
from ferryq.storage import browsing
from ferryq.storage.database import Database
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.link import Link, Terms
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Row

LEASE = 20.0
# A destination that nobody has provisioned after this long is taken to be mistyped.
UNKNOWN_SECONDS = 600.0
STEP, STEP_BYTES = 2000, 8 * MIB
# If a crash undoes a lease or a deletion, the message is merely relayed again.
REPEATABLE = Terms(durable=False)
RING = Ring("ready", OUTBOX)
DAMAGED = "its row in the outbox was damaged, and only its body and priority are left"

WAITING = "ferryq_messages where queue = :outbox and state = 0"
NEXT_LINE = f"""
    select priority, tenant from {WAITING} and (priority, tenant) < (:priority, :name)
    order by priority desc, tenant desc limit 1
"""
HEAD_OF_LINE = f"""
    select seq, ready_at, length(body) + coalesce(length(extras), 0) from {WAITING}
    and priority = :priority and tenant between :name and :name order by tenant, seq limit :most
"""
SENT_BY = f"select 1 from {WAITING} and sent_at <= :moment limit 1"
LEASE_ROWS = "update ferryq_messages set ready_at = :until where seq in :seqs"
# SQLite reuses keys, so the lease must prove that these are still the same rows.
DELETE_ROWS = "delete from ferryq_messages where seq in :seqs and ready_at = :until"


def put(link: Link, sends: Sequence[Addressed]) -> None:
    """All are to one destination."""
    name, envelopes = sends[0].name, [sent.envelope for sent in sends]
    shared = {"queue": OUTBOX, "tenant": name, "sent_at": envelopes[0].sent_at, "ready_at": 0.0}
    columns: dict[str, Sequence[object]] = {
        "priority": [envelope.priority for envelope in envelopes],
        "extras": [envelope.stamp().encode() for envelope in envelopes],
        "body": [envelope.body for envelope in envelopes],
    }
    if sends[0].queues != [name]:
        columns["kind"] = [msgspec.json.encode(sent.queues).decode() for sent in sends]
    if len(envelopes) == 1:
        link.insert_one(shared | {name: one for name, (one,) in columns.items()}, None, RING)
    else:
        link.insert_many(shared, columns)
        link.rings.add(RING)


def counts(link: Link, name: str) -> Counter[int]:
    """By priority."""
    sql = f"select priority, count(*) from {WAITING} and tenant = :name group by priority"
    return Counter(dict(link.rows(sql, outbox=OUTBOX, name=name)))


def holds_any_sent_by(link: Link, moment: float) -> bool:
    """Whether a message that was sent at or before that moment is still here."""
    return bool(link.rows(SENT_BY, outbox=OUTBOX, moment=moment))


def discard(link: Link, name: str) -> None:
    link.run(f"delete from {WAITING} and tenant = :name", outbox=OUTBOX, name=name)


def lines(link: Link) -> Iterator[tuple[int, str]]:
    """Each priority and destination that has messages here, the most urgent first."""
    priority, name = HIGHEST + 1, ""
    while found := link.rows(NEXT_LINE, outbox=OUTBOX, priority=priority, name=name):
        [(priority, name)] = found
        yield priority, name


class Lease(NamedTuple):
    rows: list[Row]
    until: float
    declarations: Declarations


class Relay:
    def __init__(self, database: Database, catalog: Catalog, broker: Broker) -> None:
        self._database, self._catalog, self._broker = database, catalog, broker
        self.refusals: dict[str, FerryqError] = {}
        """For each destination, why its last relay failed, if waiting will not mend that."""

    def step(self) -> int:
        """Relay some messages, the most urgent first, and count them.

        Those that fail stay leased, and so are tried again later.
        """
        lease = self._lease()
        failure: FerryqError | None = None
        for name, group in groupby(lease.rows, attrgetter("tenant")):
            self.refusals.pop(name, None)
            try:
                self._relay(list(group), lease)
            except (Unavailable, CommitUnknown) as error:
                failure = error
            except FerryqError as error:
                failure = self.refusals[name] = error
        if failure:
            raise failure
        return len(lease.rows)

    def _lease(self) -> Lease:
        with self._database.transaction(REPEATABLE) as link:
            link.lock(OUTBOX)
            seqs, room = [], STEP_BYTES
            for seq, size in self._unleased(link):
                seqs.append(seq)
                room -= size
                if room <= 0 or len(seqs) == STEP:
                    break
            until = self._database.now() + LEASE
            link.run(LEASE_ROWS, seqs=seqs, until=until)
            rows = [stored.row for stored in browsing.load(link, seqs)]
            return Lease(rows, until, self._catalog.current(link))

    def _unleased(self, link: Link) -> Iterator[tuple[int, int]]:
        now = self._database.now()
        for priority, name in lines(link):
            line = {"outbox": OUTBOX, "priority": priority, "name": name}
            for seq, leased_until, size in link.rows(HEAD_OF_LINE, most=STEP, **line):
                if leased_until > now:
                    break
                yield seq, size

    def _relay(self, rows: list[Row], lease: Lease) -> None:
        leaving: list[Addressed] = []
        staying: list[tuple[Addressed, str | None]] = []
        for sent, damage in map(_unpacked, rows):
            if not damage and addressing.may_publish(lease.declarations, sent):
                leaving.append(sent)
            else:
                staying.append((sent, damage))
        try:
            staying += self._publish(lease.declarations, leaving) if leaving else []
        except NotProvisioned as error:
            if not lease.declarations[rows[0].tenant].provisioned:
                self._give_up_on_old(rows, lease, str(error))
            raise
        self._remove(rows, lease, staying, leaving)

    def _give_up_on_old(self, rows: list[Row], lease: Lease, reason: str) -> None:
        """As dead letters they can be seen, and then retried or purged."""
        sent_by = self._database.now() - UNKNOWN_SECONDS
        if old := [row for row in rows if row.sent_at <= sent_by]:
            self._remove(old, lease, [(sent, reason) for sent, _ in map(_unpacked, old)], [])

    def _remove(
        self,
        rows: list[Row],
        lease: Lease,
        staying: list[tuple[Addressed, str | None]],
        published: list[Addressed],
    ) -> None:
        with self._database.transaction(REPEATABLE) as link:
            if link.run(DELETE_ROWS, seqs=[row.seq for row in rows], until=lease.until):
                declarations = self._catalog.current(link)
                for sent, reason in staying:
                    addressing.park(link, declarations, sent, reason)
                for sent in published if declarations is not lease.declarations else ():
                    addressing.park_missed(link, declarations, sent)
            link.rings.add(RING)  # Others may have passed this line by while it was leased.

    def _publish(
        self, declarations: Declarations, sends: list[Addressed]
    ) -> list[tuple[Addressed, str]]:
        """Gives those that the broker will never take, with its reasons."""
        layout = layout_of(declarations, sends[0].name)
        try:
            self._broker.publish(layout, [sent.envelope for sent in sends])
            return []
        except InvalidMessage as refusal:
            reason = str(refusal)
        except FerryqError:
            raise
        except Exception as error:  # Transports translate their own, so a message has caused it.
            reason = f"relaying it failed: {error!r}"
        if not (half := len(sends) // 2):
            return [(sends[0], reason)]
        return self._publish(declarations, sends[:half]) + self._publish(declarations, sends[half:])


def _unpacked(row: Row) -> tuple[Addressed, str | None]:
    """A send, and what is wrong with it if its row is damaged."""
    queues = [row.tenant]
    with suppress(msgspec.DecodeError):
        queues = msgspec.json.decode(row.kind, type=list[str]) if row.kind else queues
        if envelope := from_stamp({STAMP: row.extras}, row.body):
            return Addressed(envelope, row.tenant, queues), None
    rest = Envelope(
        token=row.id, id=row.id, sent_at=row.sent_at, body=row.body, priority=row.priority
    )
    return Addressed(rest, row.tenant, queues), DAMAGED
