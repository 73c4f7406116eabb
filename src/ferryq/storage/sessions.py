"""The index of the ids inside sessions. A session is one row, whose messages lie in its body."""

from ferryq.model.rows import Draft, Row, unpack_parts
from ferryq.storage.connection import Connection


def member_ids(draft: Draft) -> list[str]:
    """Give the distinct ids that a draft's messages were given, if it is a session."""
    return [*{part.id for part in unpack_parts(draft.body) if part.id}] if draft.parts else []


def list_members(connection: Connection, queue: str, draft: Draft) -> None:
    """Index the named messages of a draft that has just been stored, if it is a session."""
    if ids := member_ids(draft):
        connection.write("sessions.list_members", queue=queue, session=draft.id, members=ids)


def unlist_members(connection: Connection, deleted: list[Row]) -> None:
    """Remove from the index those of these rows that were sessions."""
    if seqs := [row.seq for row in deleted if row.parts]:
        connection.write("sessions.unlist_members", seqs=seqs)


def holding(connection: Connection, queue: str, id: str) -> set[int]:
    """Give the keys of the sessions that may hold a message with this id."""
    rows = connection.fetch("sessions.holding", queue=queue, id=id, encoded=id.encode())
    return {seq for (seq,) in rows}
