"""A worker's messages when a broker carries them.

A message is settled with the broker only after a commit has stored its receipt: with the handler's
writes, or with a copy that is parked in the database. Parked messages are ordinary rows, which the
base class serves beside the broker's, so retries, suspects and dead letters have no rule here.
"""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ferryq.brokers import outbox, receipts
from ferryq.brokers.base import Broker
from ferryq.brokers.bell import BrokerBell
from ferryq.brokers.declared import OUTBOX, is_carried, own_layout
from ferryq.brokers.inbox import FIRST_SEQ, Held, Holding, Inbox
from ferryq.brokers.intake import Intake
from ferryq.brokers.relaying import WorkersRelay
from ferryq.errors import StorageError
from ferryq.policy.lanes import Head, Take
from ferryq.storage import replies, settlement, upkeep
from ferryq.storage.database import Database
from ferryq.storage.declarations import Catalog, Declarations
from ferryq.storage.link import Kinds, Link
from ferryq.storage.rings import Bell, Ring
from ferryq.storage.rows import Reply, Row
from ferryq.storage.source import Outcomes, Source
from ferryq.storage.wake_pipe import WakePipe

STILL_A_MEMBER = "select 1 from ferryq_workers where id = :id for update"


class BrokerSource(Source):
    def __init__(self, database: Database, lease: float, broker: Broker) -> None:
        super().__init__(database, lease)
        self._broker, self._catalog = broker, Catalog()
        self._declarations = Declarations(-1, {})
        self._arrivals = WakePipe()
        self._relay = WorkersRelay(outbox.Relay(database, self._catalog, broker))
        self._last_settled = 0.0
        self._intake = Intake(broker, self._arrivals.wake)
        self._inboxes = self._intake.inboxes
        self._parked_levels: dict[str, set[int]] = {}
        self._checkpointed: dict[int, Row] = {}
        """The database's copies of running messages that have saved their progress."""
        self._receipted: WeakKeyDictionary[Link, set[str]] = WeakKeyDictionary()
        """The receipts that each open batch has inserted."""
        self._settling = threading.Lock()
        """A timeout must not settle a message while its checkpoint is parking it."""
        self._details: dict[str, Any] = {}

    # Membership

    def listen(self) -> Bell:
        self._relay.start()
        return BrokerBell(super().listen(), self._arrivals, self._with_arrivals)

    def _with_arrivals(self, rings: list[Ring]) -> list[Ring]:
        if outbox.RING in rings:
            self._relay.wake()
        if not self._arrivals.was_woken():
            return rings
        if self._intake.due:
            rings.append(Ring("declarations"))  # which brings the next pulse forward
        for queue, inbox in self._inboxes.copy().items():
            priorities, has_strays = inbox.news()
            rings += [Ring("ready", queue, priority) for priority in priorities]
            if has_strays:
                rings.append(Ring("waiting", queue))
        return rings

    def join(self, details: Mapping[str, Any]) -> None:
        self._details = dict(details)
        super().join(details)

    def describe(self, details: Mapping[str, Any]) -> None:
        super().describe(merged := self._details | dict(details))
        self._details = merged

    def pulse(self, queues: list[str]) -> upkeep.Pulse:
        pulse = super().pulse([*queues, OUTBOX])
        if pulse.tops.pop(OUTBOX, None) is not None:
            self._relay.wake()
        self._follow()
        for queue, inbox in self._inboxes.items():
            if inbox.strays():
                pulse.due[queue] = 0.0
            if (top := inbox.top()) is not None:
                pulse.tops[queue] = max(top, pulse.tops.get(queue, top))
        if self._holdings() != self._details.get("held", {}):
            pulse.due[queues[0]] = 0.0  # `advance` is called once the worker is free to write
        return pulse

    def _holdings(self) -> dict[str, dict[str, Holding]]:
        now = self.database.now()
        return {queue: it for queue, inbox in self._inboxes.items() if (it := inbox.holdings(now))}

    def _follow(self) -> None:
        if self._declarations.revision != self.revision:
            with self.database.link() as link:
                self._declarations = self._catalog.current(link)
            self._check(self._declarations)
        self._intake.follow(self._declarations, self.interests)

    def _check(self, declarations: Declarations) -> None:
        queues = list(filter(is_carried, self.interests))
        self._broker.check(own_layout(declarations, queue) for queue in queues)
        if any(declarations[it].topic and declarations[it].priority_rules for it in queues):
            self._broker.require("priority_rules on a subscription")

    def exhausted(self) -> bool:
        if self._intake.opening:
            return False
        with self.database.link() as link:
            senders = {self._declarations[queue].topic or queue for queue in self.interests}
            if self._relay.owes(link, senders, self._last_settled):
                return False
        inboxes = self._inboxes.values()
        return all(inbox.exhausted(self._broker.depth(inbox.layout)) for inbox in inboxes)

    def close(self) -> None:
        self._relay.stop()
        self._intake.close()
        self._arrivals.close()
        super().close()

    # Claiming

    def survey(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        parked = super().survey(queue, kinds, depth)
        self._parked_levels[queue] = {head.priority for head in parked}
        inbox = self._inboxes.get(queue)
        return parked + inbox.heads(depth) if inbox else parked

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        claim_parked = partial(super().claim, queue, kinds=kinds, durable=durable)
        if not (inbox := self._inboxes.get(queue)):
            return claim_parked([*map(_among_parked, takes)], limit=limit, room=room)
        self._park_strays(inbox)
        rows: list[Row] = []
        for take in takes:
            if (most := min(take.limit, limit - len(rows))) <= 0 or room <= 0:
                break
            got = []
            if take.priority in self._parked_levels.get(queue, ()):
                try:
                    got = claim_parked([_among_parked(take)], limit=most, room=room)
                except StorageError:
                    if rows:
                        return rows  # The next claim meets it again, with nothing in hand.
                    raise
            if not take.tenant:
                got += inbox.take(take.priority, most - len(got), room - _size(got))
            rows, room = rows + got, room - _size(got)
        return rows

    def most_ahead(self, queue: str) -> int:
        """The other half of a lane's room refills meanwhile."""
        inbox = self._inboxes.get(queue)
        return inbox.capacity // 2 if inbox else super().most_ahead(queue)

    def claimable(self, queue: str, wanted: int) -> int:
        inbox = self._inboxes.get(queue)
        return min(wanted, inbox.claimable()) if inbox else wanted

    def advance(self, queue: str) -> float | None:
        if inbox := self._inboxes.get(queue):
            self._park_strays(inbox)
        if (held := self._holdings()) != self._details.get("held", {}):
            self.describe({"held": held})
        return super().advance(queue)

    def _park_strays(self, inbox: Inbox) -> None:
        if strays := inbox.strays():
            with self.transaction() as link:
                parked = self._park(link, inbox, strays)
            self._parked_levels.setdefault(inbox.queue, set()).update(
                row.priority for row in parked.values()
            )
            inbox.complete(strays)

    def _park(self, link: Link, inbox: Inbox, held: list[Held], claim: int = 0) -> dict[int, Row]:
        """Gives the database's copies, of those that no other delivery has been first to."""
        first = self._insert_receipts(link, inbox, held)
        return {
            each.row.seq: receipts.park(link, inbox.queue, each.row, claim)
            for each in held
            if each.token in first
        }

    def _insert_receipts(self, link: Link, inbox: Inbox, held: list[Held]) -> set[str]:
        window = self._declarations[inbox.queue].receipt_window
        tokens = [each.token for each in held]
        return receipts.insert(link, inbox.queue, tokens, window) if held else set()

    def save_extras(self, queue: str, row: Row) -> None:
        """A broker cannot keep progress, so from its first checkpoint a message is parked."""
        if (stored := self._checkpointed.get(row.seq, row)).seq < FIRST_SEQ:
            super().save_extras(queue, replace(stored, extras=row.extras))
            return
        claim = self._new_token()
        with self._settling:
            if not (inbox := self._inboxes.get(queue)) or not (held := inbox.out([row])):
                return
            with self._doubting(claim), self.database.transaction() as link:
                # Nobody would recover the claim of a worker that has already been dismissed.
                if not link.rows(STILL_A_MEMBER, id=self.worker):
                    return
                parked = self._park(link, inbox, held, claim)
            self._checkpointed |= parked
            inbox.complete(held)

    # Settling

    def unhandled(self, link: Link, queue: str, rows: list[Row]) -> list[Row]:
        self._receipted[link] = set()
        if not (inbox := self._inboxes.get(queue)):
            return rows
        held = inbox.out(rows)
        first = self._receipted[link] = self._insert_receipts(link, inbox, held)
        repeats = {each.row.seq for each in held if each.token not in first}
        return [row for row in rows if row.seq not in repeats] if repeats else rows

    def record(self, link: Link, queue: str, rows: list[Row], answers: list[Reply]) -> None:
        held = inbox.out(rows) if (inbox := self._inboxes.get(queue)) else []
        if unreached := self._receipted[link].difference([each.token for each in held]):
            receipts.withdraw(link, queue, unreached)
        if stored := [row for row in rows if row.seq < FIRST_SEQ]:
            super().record(link, queue, stored, answers)
        else:
            replies.store(link, answers)

    def confirm(self, queue: str, rows: list[Row]) -> None:
        self._last_settled = self.database.now()
        if inbox := self._inboxes.get(queue):
            inbox.complete(inbox.out(rows))

    def settle(self, outcomes: Mapping[str, Outcomes]) -> None:
        self._last_settled = self.database.now()
        with self._settling:
            if stored := {q: it for q, each in outcomes.items() if (it := self._stored_part(each))}:
                super().settle(stored)
            for queue, each in outcomes.items():
                if inbox := self._inboxes.get(queue):
                    self._settle_held(inbox, each)
                for row in (*each.handled, *each.released, *(it.row for it in each.setbacks)):
                    self._checkpointed.pop(row.seq, None)

    def _stored_part(self, each: Outcomes) -> Outcomes | None:
        def stored(rows: list[Row]) -> list[Row]:
            copies = (self._checkpointed.get(row.seq, row) for row in rows)
            return [row for row in copies if row.seq < FIRST_SEQ]

        part = Outcomes(
            # Replies are stored with an acknowledgement, which finds nothing to delete here.
            handled=stored(each.handled) or (each.handled if each.replies else []),
            replies=each.replies,
            setbacks=[replace(it, row=row) for it in each.setbacks for row in stored([it.row])],
            released=stored(each.released),
        )
        return part if part != Outcomes() else None

    def _settle_held(self, inbox: Inbox, each: Outcomes) -> None:
        if failed := inbox.out(setback.row for setback in each.setbacks):
            with self.transaction() as link:
                parked = self._park(link, inbox, failed)
                setbacks = [
                    replace(it, row=parked[it.row.seq])
                    for it in each.setbacks
                    if it.row.seq in parked
                ]
                settlement.set_back(link, inbox.queue, setbacks)
        inbox.complete(failed + inbox.out(each.handled))
        if released := inbox.out(each.released):
            inbox.put_back(released)
            self.rung({Ring("returned", inbox.queue, it.row.priority) for it in released})


def _among_parked(take: Take) -> Take:
    """A position among the broker's messages would hide every row of the database."""
    return take if take.after < FIRST_SEQ - 1 else take._replace(after=0)


def _size(rows: list[Row]) -> int:
    return sum([len(row.body) for row in rows])
