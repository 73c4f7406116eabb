"""Turning drafts into stored messages."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from ferryq.storage import duplicates, order_keys, replies, routing
from ferryq.storage.declarations import Declarations
from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Draft, Extras, State, derived_id, unpack_parts, with_extras

UNMATCHED = "no subscription matched"
AS_GIVEN = ("kind", "extras", "id", "order_key", "parts")
_options = attrgetter(*AS_GIVEN, "tenant", "delay")
READY, DELAYED, BLOCKED = State.READY.value, State.DELAYED.value, State.BLOCKED.value


class Copy(NamedTuple):
    queue: str
    draft: Draft
    source: int
    """The place of the draft that it was made from."""


def needs_one_statement(declarations: Declarations, name: str, draft: Draft) -> bool:
    return not (draft.id or draft.order_key or draft.parts or declarations[name].is_topic)


def write_one(
    link: Link, declarations: Declarations, queue: str, draft: Draft, *, checked: bool
) -> str | None:
    """Store a draft and give its id. If `checked`, None means that the declarations were old."""
    now, priority = link.database.now(), routing.priority_of(declarations, queue, draft)
    values = {"queue": queue, "priority": priority, "sent_at": now, "ready_at": now}
    values["body"], state = draft.body, READY
    if any(_options(draft)) or draft.ttl is not None:
        values |= {name: getattr(draft, name) for name in (*AS_GIVEN, "tenant")}
        values["expires_at"] = None if draft.ttl is None else now + draft.ttl
        state = _state(draft)
        values |= {"state": state, "ready_at": now + (draft.delay or 0)}
        values = {name: value for name, value in values.items() if value is not None}
    ring = Ring("waiting", queue) if state else Ring("ready", queue, priority)
    seq = link.insert_one(values, declarations.revision if checked else None, ring)
    if draft.order_key:
        order_keys.touch(link, [(queue, draft.order_key, priority)])
    return None if seq is None else draft.id or derived_id(now, seq)


def write(
    link: Link, declarations: Declarations, name: str, drafts: list[Draft]
) -> tuple[int, str | None]:
    """Route and store drafts. Gives the number of duplicates, and the id if there is one draft."""
    is_topic = declarations[name].is_topic
    if not is_topic and len(drafts) > 1 and not any(map(attrgetter("id"), drafts)):
        _insert(link, declarations, [name] * len(drafts), drafts)
        return 0, None
    named = drafts
    if is_topic:
        ids = routing.new_ids()
        named = [draft if draft.id else replace(draft, id=next(ids)) for draft in drafts]
        copies = [
            Copy(queue, copy, source)
            for source, draft in enumerate(named)
            for queue, copy in routing.destinations(declarations, name, draft)
        ]
    else:
        copies = [Copy(name, draft, source) for source, draft in enumerate(drafts)]
    fresh = copies
    if any(draft.id or draft.parts for draft in drafts):
        fresh = without_repeats(link, declarations, copies, drafts)
    repeats = len({copy.source for copy in copies} - {copy.source for copy in fresh})
    if is_topic:
        _keep_unmatched(link, declarations, name, [c.draft for c in fresh if c.queue == name])
        fresh = [copy for copy in fresh if copy.queue != name]
        if not copies:
            _refuse_requests(link, drafts)
    if drafts[0].extras and drafts[0].id and fresh:
        replies.forget(link, Extras.unpack(drafts[0].extras).reply_to)
    if len(fresh) == 1:
        return repeats, write_one(link, declarations, *fresh[0][:2], checked=False)
    if fresh:
        fresh.sort(key=attrgetter("queue"))  # so that a batch's rows share few pages
        _insert(link, declarations, [c.queue for c in fresh], [c.draft for c in fresh])
    return repeats, named[0].id


def _state(draft: Draft) -> int:
    return BLOCKED if draft.order_key else DELAYED if draft.delay else READY


def without_repeats(
    link: Link, declarations: Declarations, copies: list[Copy], originals: list[Draft]
) -> list[Copy]:
    given: dict[str, list[str]] = defaultdict(list)
    for queue, draft, source in copies:
        ids = [part.id for part in unpack_parts(draft.body)] if draft.parts else []
        given[queue] += filter(None, [originals[source].id, *ids])
    now = link.database.now()
    unused = {
        queue: duplicates.first_seen(link, queue, ids, now, declarations[queue].dedupe_window)
        for queue, ids in sorted(given.items())
        if ids
    }

    def is_first(queue: str, id: str | None) -> bool:
        first = id is None or id in unused[queue]
        if id is not None:
            unused[queue].discard(id)
        return first

    fresh = []
    for copy in copies:
        if not is_first(copy.queue, id := originals[copy.source].id):
            continue
        if not copy.draft.parts:
            fresh.append(copy)
            continue
        parts = unpack_parts(copy.draft.body)
        namesake = next((part for part in parts if part.id == id), None)  # checked with its session
        if parts := [part for part in parts if part is namesake or is_first(copy.queue, part.id)]:
            fresh.append(copy._replace(draft=routing.with_parts(copy.draft, parts)))
    return fresh


def _columns(
    declarations: Declarations, queues: list[str], drafts: list[Draft]
) -> dict[str, Sequence[Any]]:
    """Only the columns that some draft uses, which keeps plain messages cheap."""
    priorities = list(map(attrgetter("priority"), drafts))
    if None in priorities:
        pairs = zip(queues, drafts, strict=True)
        priorities = [routing.priority_of(declarations, queue, draft) for queue, draft in pairs]
    columns: dict[str, Sequence[Any]] = {"queue": queues, "priority": priorities}
    columns["body"] = [draft.body for draft in drafts]
    for name in AS_GIVEN:
        if any(map(attrgetter(name), drafts)):
            columns[name] = list(map(attrgetter(name), drafts))
    if any(map(attrgetter("tenant"), drafts)):
        columns["tenant"] = [draft.tenant or "" for draft in drafts]
    return columns


def _insert(link: Link, declarations: Declarations, queues: list[str], drafts: list[Draft]) -> None:
    now, columns = link.database.now(), _columns(declarations, queues, drafts)
    shared: dict[str, Any] = {"sent_at": now, "ready_at": now}
    if set(map(attrgetter("ttl"), drafts)) != {None}:
        columns["expires_at"] = [None if d.ttl is None else now + d.ttl for d in drafts]
    if any(map(attrgetter("delay"), drafts)):
        columns["ready_at"] = [now + (draft.delay or 0) for draft in drafts]
        del shared["ready_at"]
    states = [READY] * len(drafts)
    if "ready_at" in columns or "order_key" in columns:
        columns["state"] = states = list(map(_state, drafts))
    priorities = columns["priority"]
    lanes = set(zip(queues, priorities, states, strict=True))
    if len(lanes) == 1:
        shared |= {name: columns.pop(name)[0] for name in ("queue", "priority")}
    link.insert_many(shared, columns)
    for queue, priority, state in lanes:
        link.rings.add(Ring("waiting", queue) if state else Ring("ready", queue, priority))
    if "order_key" in columns:
        order_keys.touch(link, zip(queues, columns["order_key"], priorities, strict=True))


def _keep_unmatched(
    link: Link, declarations: Declarations, topic: str, drafts: list[Draft]
) -> None:
    if drafts:
        now = link.database.now()
        shared = {"sent_at": now, "state": State.DEAD.value, "reason": UNMATCHED}
        kept = [with_extras(replace(d), prioritized=True) if d.priority == 0 else d for d in drafts]
        columns = _columns(declarations, [topic] * len(kept), kept)
        link.insert_many(shared, columns | {"ready_at": [now + (d.delay or 0) for d in kept]})
        _refuse_requests(link, drafts)


def _refuse_requests(link: Link, drafts: list[Draft]) -> None:
    tokens = (Extras.unpack(draft.extras).reply_to for draft in drafts)
    replies.store(link, [replies.failure(token, UNMATCHED) for token in tokens if token])
