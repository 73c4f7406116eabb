"""Claiming on PostgreSQL, which `ferryq_claim` does in one statement."""

from itertools import starmap

import msgspec

from ferryq.errors import StorageError
from ferryq.model.rows import Row
from ferryq.storage.claim import ClaimRequest
from ferryq.storage.connection import Connection

OUTDATED = "FQ001"


def claim(connection: Connection, claim: ClaimRequest) -> list[Row] | None:
    """Commit a claim. None means that the worker has lapsed or its declarations are old."""
    params = vars(claim) | {"takes": msgspec.json.encode(claim.takes).decode()}
    try:
        return list(starmap(Row, connection.fetch("messages.claim", **params)))
    except StorageError as error:
        if getattr(error.__cause__, "sqlstate", None) == OUTDATED:
            return None
        raise
