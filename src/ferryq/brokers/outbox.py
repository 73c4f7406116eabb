"""The outbox: sends that commit with a transaction, and are then relayed to the broker.

Each row holds its send's token, so a relay that is repeated publishes the same send again. The
rows of one priority and destination form a group, of which a relay leases the first. That keeps
the group in order, and holds no lock while the broker is being waited for.

A broker may report one message that it will never take as a passing fault of its own. So entries
that keep failing are leased fewer at a time, until the one at fault is alone.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ferryq.brokers.addressing import Addressed
from ferryq.brokers.envelope import STAMP, Envelope, from_stamp
from ferryq.model.limits import MIB
from ferryq.model.priority import HIGHEST
from ferryq.model.rows import derived_id, unpack_parts
from ferryq.storage.connection import Connection
from ferryq.storage.send_plan import IN_OUTBOX, Outbound

LEASE = 20.0
STEP, STEP_BYTES = 2000, 8 * MIB
NARROWED = (50, 1)
"""How many entries are leased together after their second failure, and after their third."""
LOCK = "ferryq:outbox"
DAMAGED = "its row in the outbox was damaged, and only its body and priority are left"


class Entry(NamedTuple):
    """A row of the outbox."""

    seq: int
    sent_at: float
    failures: int
    priority: int
    destination: str
    subscriptions: str | None
    stamp: bytes | None
    body: bytes

    def unpacked(self) -> tuple[Addressed, str | None]:
        """Give the send, and what is wrong with it if the row is damaged."""
        queues = [self.destination]
        with suppress(msgspec.DecodeError):
            if self.subscriptions:
                queues = msgspec.json.decode(self.subscriptions, type=list[str])
            if envelope := from_stamp({STAMP: self.stamp}, self.body):
                # A session may have lost its repeated messages since it was stamped.
                if envelope.parts and (parts := unpack_parts(self.body)):
                    envelope.parts, envelope.kind = len(parts), parts[0].kind
                return Addressed(envelope, self.destination, queues), None
        id = derived_id(self.sent_at, self.seq)
        rest = Envelope(
            token=id, id=id, sent_at=self.sent_at, body=self.body, priority=self.priority
        )
        return Addressed(rest, self.destination, queues), DAMAGED


def packed(sent: Addressed) -> Outbound:
    """Give a send as a plan puts it in the outbox."""
    envelope, name, queues = sent
    return Outbound(envelope.id, name, queues, envelope.priority, envelope.stamp().encode())


def lease(connection: Connection) -> tuple[list[Entry], float]:
    """Lease the next entries to relay. Give them, the most urgent first, and the lease's end."""
    connection.lock(LOCK)
    seqs, room = [], STEP_BYTES
    for seq, size in _unleased(connection):
        seqs.append(seq)
        room -= size
        if room <= 0 or len(seqs) == STEP:
            break
    until = connection.database.now() + LEASE
    leased = connection.fetch("outbox.lease", seqs=seqs, until=until) if seqs else []
    entries = {row[0]: Entry(*row) for row in leased}
    return [entries[seq] for seq in seqs if seq in entries], until


def _unleased(connection: Connection) -> Iterator[tuple[int, int]]:
    now = connection.database.now()
    for group in _groups(connection):
        first = connection.fetch("outbox.first_of_group", most=STEP, **group._asdict())
        for seq, leased_until, _, size in first[: _at_once(first[0][2])] if first else ():
            if leased_until > now:
                break
            yield seq, size


def _at_once(failures: int) -> int:
    return STEP if failures < 2 else NARROWED[failures > 2]


def is_singled_out(entries: list[Entry]) -> bool:
    """Tell whether these are one entry, which was leased alone because it keeps failing."""
    return len(entries) == 1 and entries[0].failures > 2


def count_failure(connection: Connection, entries: list[Entry], until: float) -> None:
    """Note that leased entries were not published, although the broker was answering."""
    connection.write("outbox.count_failure", seqs=[it.seq for it in entries], until=until)


def remove(connection: Connection, entries: list[Entry], until: float) -> bool:
    """Delete leased entries, and tell whether the lease that ends at `until` still held them."""
    # Other relays may have passed these groups by while they were leased.
    connection.notifications.add(IN_OUTBOX)
    return bool(connection.write("outbox.remove", seqs=[it.seq for it in entries], until=until))


def discard(connection: Connection, destination: str) -> None:
    """Delete all that waits for one queue or topic."""
    connection.write("outbox.discard", destination=destination)


def is_empty(connection: Connection) -> bool:
    """Tell whether nothing waits to be relayed."""
    return not any(_groups(connection))


def destinations(connection: Connection) -> set[str]:
    """Give the queues and topics for which something waits."""
    return {group.destination for group in _groups(connection)}


def counts(connection: Connection, destination: str) -> dict[int, int]:
    """Count what waits for one queue or topic, by priority."""
    return dict(connection.fetch("outbox.counts", destination=destination))


def holds_any_sent_by(connection: Connection, time: float) -> bool:
    """Tell whether a message that was sent at or before that time still waits."""
    return bool(connection.fetch("outbox.any_sent_by", time=time))


class _Group(NamedTuple):
    priority: int
    destination: str


def _groups(connection: Connection) -> Iterator[_Group]:
    """Give the groups that have rows, the most urgent first."""
    group = _Group(HIGHEST + 1, "")
    while found := connection.fetch("outbox.next_group", **group._asdict()):
        yield (group := _Group(*found[0]))
