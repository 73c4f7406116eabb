"""Where a send goes and at what priority, by the stored declarations."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace

from ferryq.storage.declarations import Declarations
from ferryq.storage.rows import Draft, Extras, Part, pack_parts, unpack_parts


def destinations(declarations: Declarations, topic: str, draft: Draft) -> list[tuple[str, Draft]]:
    """A copy for each subscription that matches, or else one for the topic's own dead letters."""
    match = declarations.subscriptions[topic].match
    kept = [] if declarations[topic].unmatched == "drop" else [topic]

    def queues(message: Draft | Part) -> list[str]:
        return match(Extras.unpack(message.extras).properties, message.kind, message.id) or kept

    if draft.parts is None:
        return [(queue, draft) for queue in queues(draft)]
    sessions = defaultdict(list)
    for part in unpack_parts(draft.body):
        for queue in queues(part):
            sessions[queue].append(part)
    copies = {queue: with_parts(draft, parts) for queue, parts in sessions.items()}
    if topic in copies and len(copies) > 1:  # or its redrive would pass for a repeat of the rest
        copies[topic].id = next(new_ids())
    return list(copies.items())


def with_parts(session: Draft, parts: list[Part]) -> Draft:
    return replace(session, body=pack_parts(parts), parts=len(parts), kind=parts[0].kind)


def priority_of(declarations: Declarations, queue: str, draft: Draft) -> int:
    if draft.priority is not None:
        return draft.priority
    if draft.extras is None and queue not in declarations.rules:
        return 0
    messages: list[Draft] | list[Part] = unpack_parts(draft.body) if draft.parts else [draft]
    return max(
        declarations.priority(queue, Extras.unpack(each.extras).properties, each.kind, each.id)
        for each in messages
    )


def new_ids() -> Iterator[str]:
    """Ids for copies to share. They ascend, which keeps their index compact."""
    prefix = f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}"
    return (f"{prefix}{number:06x}" for number in count())
