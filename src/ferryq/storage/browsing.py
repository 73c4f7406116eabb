"""Reading stored messages without claiming them."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ferryq.storage.link import Link
from ferryq.storage.rows import COLUMNS, Row, State, seq_in

PAGE = 500
PAGE_BYTES = 16 * 1024 * 1024

# Each repeats the condition of its partial index.
IN_STATE = {
    State.READY: "queue = :queue and state = 0",
    State.RUNNING: "queue = :queue and claim is not null",
    State.DELAYED: "queue = :queue and state = 2 and state not in (0, 1)",
    State.BLOCKED: "queue = :queue and state = 3 and state not in (0, 1)",
    State.DEAD: "queue = :queue and state = 4 and state not in (0, 1)",
}


class Stored(NamedTuple):
    row: Row
    state: State
    reason: str | None
    traceback: str | None


def load(link: Link, seqs: list[int], *, locked: bool = False) -> list[Stored]:
    """Those of the rows that still exist, in the order given."""
    rows = link.rows(
        f"select state, reason, traceback, {COLUMNS} from ferryq_messages where seq in :seqs"
        + " for update" * locked,
        seqs=seqs,
    )
    found = {
        values[0]: Stored(Row(*values), State(state), reason, traceback)
        for state, reason, traceback, *values in rows
    }
    return [found[seq] for seq in seqs if seq in found]


def find(link: Link, queue: str, id: str, *, locked: bool = True) -> list[Stored]:
    """The rows that hold a message with this id. A dead one may share it with another."""
    named = "select seq from ferryq_messages where queue = :queue and id = :id"
    keyed = "select seq from ferryq_messages where seq = :seq and queue = :queue"
    seqs = link.rows(named, queue=queue, id=id)
    if seq := seq_in(id):
        seqs += link.rows(keyed, queue=queue, seq=seq)
    if not seqs:
        sessions = "select seq from ferryq_messages where queue = :queue and parts is not null"
        seqs = [
            (seq,)
            for (seq,) in link.rows(sessions, queue=queue)
            if any(_holds(stored.row, id) for stored in load(link, [seq]))
        ]
    candidates = load(link, list({seq for (seq,) in seqs}), locked=locked)
    return [stored for stored in candidates if _holds(stored.row, id)]


def _holds(row: Row, id: str) -> bool:
    return row.id == id or any(member.id == id for member in row.shown_members())


def listed(link: Link, queue: str, state: State, limit: int | None) -> Iterator[Stored]:
    """Rows in one state: ready ones as they would run, the others by their time."""
    for keys in pages(link, queue, state, limit):
        yield from load(link, keys)


def pages(link: Link, queue: str, state: State, limit: int | None) -> Iterator[list[int]]:
    """The keys of `listed`, in pages whose bodies fit in memory together."""
    select = f"select seq, length(body) from ferryq_messages where {IN_STATE[state]}"
    most = 2**62 if limit is None else limit
    if state is State.READY:
        sql = f"{select} and priority = :priority order by tenant, seq limit :most"
        levels = (head.priority for head in link.survey(queue, None, 1))
        found = chain.from_iterable(
            link.rows(sql, queue=queue, priority=p, most=most) for p in levels
        )
    else:
        sql = f"{select} order by ready_at, seq limit :most"
        found = chain(link.rows(sql, queue=queue, most=most))
    page: list[int] = []
    room = PAGE_BYTES
    for _, (seq, size) in zip(range(most), found, strict=False):
        page.append(seq)
        room -= size
        if room <= 0 or len(page) == PAGE:
            yield page
            page, room = [], PAGE_BYTES
    if page:
        yield page
