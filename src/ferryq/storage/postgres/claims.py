"""Claiming on PostgreSQL, which `ferryq_claim` does in one statement."""

from itertools import starmap
from typing import Any

import msgspec

from ferryq.errors import StorageError
from ferryq.model.rows import Row
from ferryq.storage.claim import ClaimRequest
from ferryq.storage.connection import Connection

OUTDATED = "FQ001"


def claim(connection: Connection, claim: ClaimRequest) -> list[Row] | None:
    """Commit a claim. None means that the worker has lapsed or its declarations are old."""
    try:
        return list(starmap(Row, connection.fetch("messages.claim", **_params(claim))))
    except StorageError as error:
        if getattr(error.__cause__, "sqlstate", None) == OUTDATED:
            return None
        raise


def commit_and_claim(connection: Connection, claim: ClaimRequest) -> list[Row] | None:
    """Commit the open transaction, and then a claim. None means that only the claim failed."""
    rows = connection.commit_and_fetch("messages.claim", **_params(claim))
    return None if rows is None else list(starmap(Row, rows))


def _params(claim: ClaimRequest) -> dict[str, Any]:
    return vars(claim) | {"takes": msgspec.json.encode(claim.takes).decode()}
