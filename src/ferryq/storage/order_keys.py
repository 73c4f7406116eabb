"""Order keys: at most one message of a key is ever out of the blocked state.

Senders and settlements take no locks. A keyed message is stored blocked, returns to blocked when
it fails, and each such change leaves a turn in the same transaction. Workers work through the
turns one worker at a time, and free a key's oldest message if no other is out. Whatever races with
that leaves a turn of its own, so nothing is stranded. With one writer nothing can race, so the
change itself frees the next message.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import starmap, takewhile
from typing import NamedTuple

from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import COLUMNS, Row

STEP = 2000

Touch = tuple[str, str | None, int]
"""A message's queue, order key and priority."""

TURNS = """
    select seq from ferryq_turns where queue between {queue} and {queue}
    order by queue, priority desc, seq
"""
LEAVE_TURNS = """
    insert into ferryq_turns (queue, order_key, priority)
    select :queue, * from unnest(cast(:keys as text[]), cast(:priorities as smallint[]))
"""
TAKE_TURNS = """
    delete from ferryq_turns where queue = :queue and seq in :seqs returning order_key
"""
_OF_KEY = "select seq from ferryq_messages where queue = :queue and order_key = {key}"
OUT = f"{_OF_KEY} and state < 3 order by state, seq"
# Seeing the 3, PostgreSQL may scan the index of all that wait. SQLite needs it to find its index.
IN_LINE = f"{_OF_KEY} and state >= opaque(3) and state < 4 order by state, seq"
# A message that is out stands in the way of the blocked ones.
FIRST = f"coalesce(({OUT} limit 1), ({IN_LINE} limit 1))"
FIRST_OF_EACH = f"select {FIRST.format(key='touched.value')} from each(:keys) touched"
FREE = """
    update ferryq_messages set state = case when ready_at > :now then 2 else 0 end
    where seq in :seqs and state + 0 = 3 returning state, priority
"""
BLOCK = "update ferryq_messages set state = 3 where seq in :seqs and state + 0 in (0, 2)"
NEXT_OF_EACH = f"""
    select (
        select string_agg(cast(seq as text), ',')
        from ({IN_LINE.format(key="held.value")} limit :each) successors
    ) from each(:keys) held
"""


class Successor(NamedTuple):
    seq: int
    order_key: str
    kind: str | None
    priority: int
    ready_at: float
    suspicion: int
    size: int


def touch(link: Link, messages: Iterable[Touch]) -> None:
    """See to it that the next message of each queue and key is freed, if it may be."""
    by_queue: dict[str, dict[str, int]] = defaultdict(dict)
    for queue, key, priority in dict.fromkeys(messages):
        if key is not None:
            by_queue[queue][key] = max(priority, by_queue[queue].get(key, priority))
    for queue, touched in by_queue.items():
        if link.database.single_writer:
            _free_next(link, queue, [*touched])
            continue
        link.run(LEAVE_TURNS, queue=queue, keys=[*touched], priorities=[*touched.values()])
        link.rings.add(Ring("waiting", queue))


def line_up_again(link: Link, queue: str, keys: dict[str, int]) -> None:
    """An earlier message of each key is back, and goes ahead of one that has not been claimed."""
    if keys:
        firsts = [seq for (seq,) in link.rows(FIRST_OF_EACH, queue=queue, keys=[*keys]) if seq]
        link.run(BLOCK, seqs=firsts)
        touch(link, [(queue, key, priority) for key, priority in keys.items()])


def admit(link: Link, queue: str) -> bool:
    """Free the next message of some touched keys. Tells whether more turns remain."""
    link.lock(f"turns of {queue}")
    first = TURNS.format(queue=":queue") + " limit :step"
    turns = [seq for (seq,) in link.rows(first, queue=queue, step=STEP)]
    if turns:
        keys = {key for (key,) in link.rows(TAKE_TURNS, queue=queue, seqs=turns)}
        _free_next(link, queue, list(keys))
    return len(turns) == STEP


def _free_next(link: Link, queue: str, keys: list[str]) -> None:
    seqs = [seq for (seq,) in link.rows(FIRST_OF_EACH, queue=queue, keys=keys) if seq]
    for state, priority in set(link.rows(FREE, seqs=seqs, now=link.database.now())):
        link.rings.add(Ring("waiting", queue) if state else Ring("ready", queue, priority))


def claim_successors(
    link: Link, queue: str, heads: list[Row], each: int, may_follow: Callable[[Successor], bool]
) -> list[Row]:
    """Add the next messages of these heads' keys to their claim, to share a batch with them."""
    keys = [row.order_key for row in heads]
    listed = [text for (text,) in link.rows(NEXT_OF_EACH, queue=queue, keys=keys, each=each)]
    if not any(listed):
        return []
    lines = defaultdict(list)
    for successor in starmap(
        Successor,
        link.rows(
            "select seq, order_key, kind, priority, ready_at, suspicion, length(body) "
            "from ferryq_messages where seq in :seqs order by seq",
            seqs=[int(seq) for text in listed if text for seq in text.split(",")],
        ),
    ):
        lines[successor.order_key].append(successor)
    rows = link.rows(
        "update ferryq_messages set state = 1, claim = :claim where seq in :seqs and state + 0 = 3 "
        f"and exists (select 1 from ferryq_messages where seq = :head and claim + 0 = :claim) "
        f"returning {COLUMNS}",
        seqs=[one.seq for line in lines.values() for one in takewhile(may_follow, line)],
        claim=heads[0].claim,
        head=heads[0].seq,
    )
    return list(starmap(Row, sorted(rows)))
