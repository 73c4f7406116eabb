"""Telling a first send of an id from a repeat, without ever raising a uniqueness error."""

from ferryq.storage.link import Link
from ferryq.storage.rows import derived_id, seq_in

# A racing sender waits here for the other's commit. One order of ids keeps them from deadlocking.
REMEMBER = """
    insert into ferryq_ids as seen (queue, id, expires_at)
    select :queue, value, :until from each(:ids) given where true order by value
    on conflict (queue, id) do update set expires_at = excluded.expires_at
    where seen.expires_at <= :now
    returning id
"""
IN_QUEUE = """
    select value from each(:ids) given where (
        select min(state) from ferryq_messages where queue = :queue and id = given.value
    ) < 4
"""
DERIVED = """
    select sent_at, seq from ferryq_messages
    where seq in :seqs and queue = :queue and state <> 4 and id is null
"""


def first_seen(link: Link, queue: str, ids: list[str], now: float, window: float) -> set[str]:
    """Remember the ids, and give those that are neither in the queue nor within their window."""
    ids = list(dict.fromkeys(ids))
    fresh = {id for (id,) in link.rows(REMEMBER, queue=queue, ids=ids, now=now, until=now + window)}
    if not fresh:
        return fresh
    present = {id for (id,) in link.rows(IN_QUEUE, queue=queue, ids=list(fresh))}
    if seqs := [seq for seq in map(seq_in, fresh) if seq]:
        present |= fresh & {derived_id(*row) for row in link.rows(DERIVED, queue=queue, seqs=seqs)}
    if present:
        # A repeat that is dropped does not start a new window.
        forget = "delete from ferryq_ids where queue = :queue and id in :ids"
        link.run(forget, queue=queue, ids=list(present))
    return fresh - present
