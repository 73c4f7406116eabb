"""What some sends will store, worked out with no I/O from one revision of the declarations.

Only the database knows which ids are repeats, so a plan holds every copy that may be stored. Each
database carries it out in its own `writer.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ferryq.model.ids import MessageId, PipelinedId, RepeatedId
from ferryq.model.rows import Draft, Extras, derived_id, unpack_parts, with_extras, with_parts
from ferryq.model.states import State
from ferryq.storage import routing, sessions
from ferryq.storage.declarations import Declarations
from ferryq.storage.notifications import Notification

UNMATCHED = "no subscription matched"
AS_GIVEN = {
    name: attrgetter(name) for name in ("kind", "extras", "id", "order_key", "parts", "after_group")
}
"""The fields of a draft that are stored in the columns of the same names."""
READY, DELAYED, BLOCKED = State.READY.value, State.DELAYED.value, State.BLOCKED.value
DEAD = State.DEAD.value
IN_OUTBOX = Notification("ready", "ferryq:outbox")

Columns = dict[str, Sequence[Any]]


class Outbound(Struct):
    """A send that a broker will carry, and that waits in the outbox until then."""

    id: str
    destination: str
    queues: list[str]
    priority: int
    stamp: bytes


class Copy(Struct, gc=False):
    """A draft on its way to one queue, or to the dead letters of its topic."""

    queue: str
    draft: Draft
    send: int
    """The place of its send in the plan."""
    given_id: str | None
    """Its id, if that may be a repeat."""
    outbound: Outbound | None = None


class SendPlan:
    """The copies that some sends make, at one time and by one revision of the declarations."""

    def __init__(self, declarations: Declarations, now: float) -> None:
        self.declarations, self.now = declarations, now
        self.copies: list[Copy] = []
        self.ids: list[str | None] = []
        """Each send's id, or None if that will be derived from its row."""
        self.fans_out = False
        """Whether a send may have several copies, which then share its body."""
        self.dropped_requests: list[str] = []
        """The reply tokens of the requests that a topic has dropped, as nothing matched."""

    def add(self, name: str, drafts: list[Draft], outbound: Sequence[Outbound | None] = ()) -> None:
        """Route drafts to a queue or topic, or to the outbox for those that are `outbound`."""
        is_topic, numbered = self.declarations[name].is_topic, enumerate(drafts, len(self.ids))
        if not is_topic and not any(outbound):
            self.copies += [Copy(name, draft, send, draft.given_id) for send, draft in numbered]
            self.ids += [draft.id for draft in drafts]
            return
        new_ids, self.fans_out = routing.new_ids(), self.fans_out or is_topic
        for (send, draft), out in zip(numbered, outbound or repeat(None), strict=False):
            if out:
                self.copies += [Copy(queue, draft, send, draft.id, out) for queue in out.queues]
                self.ids.append(out.id)
            elif is_topic:
                self._fan_out(name, replace(draft, id=draft.id or next(new_ids)), send, draft.id)
            else:
                self.add(name, [draft])
        if not any(outbound):
            self.copies.sort(key=attrgetter("queue"))  # so that a batch's rows share few pages

    def _fan_out(self, topic: str, draft: Draft, send: int, given_id: str | None) -> None:
        destinations = routing.destinations(self.declarations, topic, draft)
        for queue, copy in destinations:
            if queue == topic and copy.priority == 0:  # A redrive must know who chose that.
                copy = with_extras(replace(copy), prioritized=True)
            self.copies.append(Copy(queue, copy, send, given_id))
        if not destinations and (token := reply_to(draft)):
            self.dropped_requests.append(token)
        self.ids.append(draft.id)

    def name_all(self) -> None:
        """Give an id to each send that has none, where nobody will learn the key of its row."""
        new_ids = routing.new_ids()
        for copy in self.copies:
            if not self.ids[copy.send]:
                copy.draft = replace(copy.draft, id=next(new_ids))
                self.ids[copy.send] = copy.draft.id

    def dedupe_window(self, queue: str) -> float:
        """Give the seconds for which a queue remembers an id."""
        return self.declarations[queue].dedupe_window

    def columns(self, copies: list[Copy]) -> Columns:
        """Give these copies as rows of the table of messages, in only the columns that they use."""
        declarations, now = self.declarations, self.now
        queues, drafts = [copy.queue for copy in copies], [copy.draft for copy in copies]
        columns: Columns = {"queue": queues, "body": [draft.body for draft in drafts]}
        for name, field in AS_GIVEN.items():
            if any(map(field, drafts)):
                columns[name] = [*map(field, drafts)]
        if "extras" in columns or "parts" in columns or declarations.rules:
            columns["priority"] = [*map(routing.priority_of, repeat(declarations), queues, drafts)]
        else:
            columns["priority"] = [draft.priority or 0 for draft in drafts]
        if rare := [it for it in drafts if it.tenant or it.delay or it.at or it.ttl is not None]:
            if any(draft.tenant for draft in rare):
                columns["tenant"] = [draft.tenant or "" for draft in drafts]
            if any(draft.ttl is not None for draft in rare):
                columns["expires_at"] = [None if it.ttl is None else now + it.ttl for it in drafts]
            if any(draft.delay or draft.at for draft in rare):
                columns["ready_at"] = [draft.ready_at(now) for draft in drafts]
        if columns.keys() & {"ready_at", "order_key", "after_group"}:
            columns["state"] = [state_of(draft, now) for draft in drafts]
        if self.fans_out and (topics := {it for it in {*queues} if declarations[it].is_topic}):
            _as_dead_letters(columns, [queue in topics for queue in queues])
        return columns


class SendResult(NamedTuple):
    """What came of a plan."""

    plan: SendPlan
    stored: list[Copy]
    """The copies that were no repeats. If nobody has waited to learn that, all are here."""
    seqs: Sequence[int] = ()
    """The keys of their rows, where an id may have to be derived from one."""
    was_stored: Callable[[], bool] | None = None
    """If nobody has waited yet, this waits, and tells whether anything was stored."""

    def repeats(self) -> set[int]:
        """Give the places of the sends that were dropped as duplicates."""
        if len(self.stored) == len(self.plan.copies):
            return set()
        return {copy.send for copy in self.plan.copies} - {copy.send for copy in self.stored}

    def ids(self) -> list[str]:
        """Give what each send returns."""
        plan, repeats = self.plan, self.repeats()
        if self.was_stored and any(copy.given_id for copy in self.stored):
            return [PipelinedId.of(id or "", self.was_stored) for id in plan.ids]
        in_rows = [copy.send for copy in self.stored if not copy.outbound]
        seqs = dict(zip(in_rows, self.seqs, strict=False))
        return [
            RepeatedId(id) if at in repeats else MessageId(id or derived_id(plan.now, seqs[at]))
            for at, id in enumerate(plan.ids)
        ]


def _as_dead_letters(columns: Columns, are_unmatched: list[bool]) -> None:
    changes = ("state", READY, DEAD), ("reason", None, UNMATCHED), ("expires_at", None, None)
    for name, usual, dead in changes:
        values = zip(are_unmatched, columns.get(name, repeat(usual)), strict=False)
        columns[name] = [dead if is_unmatched else value for is_unmatched, value in values]


def reply_to(draft: Draft) -> str | None:
    """Give the token of a draft's reply, if it is a request."""
    is_likely = draft.extras and b'"reply_to"' in draft.extras
    return Extras.unpack(draft.extras).reply_to if is_likely else None


def state_of(draft: Draft, now: float) -> int:
    """Give the state in which a draft is stored."""
    if draft.order_key or draft.after_group:
        return BLOCKED
    return DELAYED if draft.ready_at(now) > now else READY


def given_ids(copies: list[Copy]) -> dict[str, list[str]]:
    """Give the ids that each queue must check, with the queues in their order of locking."""
    given: dict[str, list[str]] = defaultdict(list)
    for copy in copies:
        if copy.given_id:  # A session with named messages has one too.
            given[copy.queue].append(copy.given_id)
            if copy.draft.parts:
                given[copy.queue] += sessions.member_ids(copy.draft)
    return dict(sorted(given.items()))


def first_copies(copies: list[Copy], unused: dict[str, set[str]]) -> list[Copy]:
    """Keep the first copy, or message of a session, for each unused id, and those with no id."""

    def is_first(queue: str, id: str | None) -> bool:
        first = id is None or id in unused[queue]
        if id is not None:
            unused[queue].discard(id)
        return first

    if not unused:
        return copies
    fresh = []
    for copy in copies:
        if not is_first(copy.queue, copy.given_id):
            continue
        if not copy.draft.parts:
            fresh.append(copy)
            continue
        parts = unpack_parts(copy.draft.body)
        namesake = next((it for it in parts if it.id == copy.given_id), None)  # already checked
        if parts := [part for part in parts if part is namesake or is_first(copy.queue, part.id)]:
            fresh.append(replace(copy, draft=with_parts(copy.draft, parts)))
    return fresh
