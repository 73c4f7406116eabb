"""Which of PostgreSQL's errors will pass by themselves, and what to say of those that will not."""

import psycopg

from ferryq.errors import InvalidMessage, StorageError, Unavailable
from ferryq.storage.errors import claim_lost
from ferryq.storage.migrations import tables_vanished

CONFLICTS = ("40001", "40P01")
LOCK_TIMEOUT, CANCELLED = "55P03", "57014"
DISK_FULL, READ_ONLY = "53100", "25006"
# Classes 08 and 53 are failed connections and exhausted resources, and 57P is a shutdown.
OUTAGES = ("08", "53", "57P", READ_ONLY)
ABORTED, FORBIDDEN, UNTRANSLATABLE = "25P02", "42501", "22P05"
CLAIM_LOST = "FQ002"
NO_TABLE, NO_SCHEMA, NO_CURSOR = "42P01", "3F000", "34000"


def unencodable(error: UnicodeEncodeError) -> InvalidMessage:
    """Give the error for text that the caller's own connection cannot carry."""
    return InvalidMessage(
        f"tx's client encoding, {error.encoding}, cannot hold {error.object[error.start]!r}; "
        "connect with client_encoding=UTF8, or use names and ids that it can hold"
    )


def explain(error: psycopg.Error, label: str, *, lost: bool) -> StorageError:
    """Give `Unavailable` for an outage, and otherwise an error that names the fix."""
    state = error.sqlstate or ""
    detail = " ".join((error.diag.message_primary or str(error)).split())
    if lost or state.startswith(OUTAGES):
        suspects = "the URL, the password and the server" if lost else "the server"
        if state == READ_ONLY:
            suspects = "that the transaction is not read-only, and the server is not a standby"
        return Unavailable(f"{label} is unavailable ({detail}); check {suspects}", database=label)
    if state == CLAIM_LOST:
        return claim_lost()
    if state == NO_TABLE and "ferryq_" in detail:
        return tables_vanished(label)
    fix = {
        ABORTED: "; roll that transaction back, as an earlier statement in it has failed",
        FORBIDDEN: "; grant the role that right",
        NO_SCHEMA: "; if it was renamed, restart with the new name in the search_path",
        UNTRANSLATABLE: "; use names and ids that this encoding can hold, or a UTF8 database",
    }.get(state, "")
    return StorageError(f"{label} refused: {detail}{fix}")
