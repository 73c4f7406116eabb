"""Where a send goes and at what priority, by the stored declarations."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from ferryq.errors import InvalidMessage
from ferryq.model.rows import Draft, Extras, Part, unpack_parts, with_parts
from ferryq.storage.declarations import Declarations


def destinations(declarations: Declarations, topic: str, draft: Draft) -> list[tuple[str, Draft]]:
    """Give a copy for each subscription that matches, or else one for the topic's dead letters."""
    match = declarations.subscriptions[topic].match
    kept = [] if declarations[topic].unmatched == "drop" else [topic]
    if draft.parts is None:
        extras = Extras.unpack(draft.extras)
        queues = match(extras.properties, draft.kind, draft.id) or kept
        if extras.reply_to and len(queues) > 1:
            raise InvalidMessage(
                f"a request has one reply, but this one matches {queues[0]!r} and {queues[1]!r}; "
                "give it properties that match one subscription, or request from that one directly"
            )
        return [(queue, draft) for queue in queues]
    sessions = defaultdict(list)
    for part in unpack_parts(draft.body):
        for queue in match(Extras.unpack(part.extras).properties, part.kind, part.id) or kept:
            sessions[queue].append(part)
    copies = {
        queue: draft if len(parts) == draft.parts else with_parts(draft, parts)
        for queue, parts in sessions.items()
    }
    if topic in copies and len(copies) > 1:  # or its redrive would pass for a repeat of the rest
        copies[topic].id = next(new_ids())
    return list(copies.items())


def priority_of(declarations: Declarations, queue: str, draft: Draft) -> int:
    """Give the priority that the sender chose, or else the one that the queue's rules give."""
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
