"""Receipts: the database's proof that it has taken over a send, handled or parked.

Whoever inserts a send's receipt first owns that send. Every other delivery of it is only settled.
"""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Row, State

# A racing worker waits here for the other's commit. One order keeps them from deadlocking.
INSERT = """
    insert into ferryq_ids (queue, id, expires_at)
    select :key, value, :until from each(:tokens) given where true order by value
    on conflict (queue, id) do nothing returning id
"""


def insert(link: Link, queue: str, tokens: Iterable[str], window: float) -> set[str]:
    """Gives those of the tokens that had no receipt."""
    until = link.database.now() + window
    rows = link.rows(INSERT, key=_key(queue), tokens=list(tokens), until=until)
    return {token for (token,) in rows}


def withdraw(link: Link, queue: str, tokens: Iterable[str]) -> None:
    sql = "delete from ferryq_ids where queue = :key and id in :tokens"
    link.run(sql, key=_key(queue), tokens=list(tokens))


def park(link: Link, queue: str, row: Row, claim: int = 0) -> Row:
    """Store a broker's message as an ordinary one: ready, or else running under `claim`."""
    values = asdict(row) | {"queue": queue, "id": row.id, "claim": claim or None}
    values["state"] = (State.RUNNING if claim else State.READY).value
    del values["seq"], values["given_id"]
    given = {column: value for column, value in values.items() if value is not None}
    seq = link.insert_one(given, None, Ring("returned", queue, row.priority))
    return replace(row, seq=seq, claim=claim)


def _key(queue: str) -> str:
    """The table also holds the ids that senders gave, under the queue's bare name."""
    return f"receipt:{queue}"
