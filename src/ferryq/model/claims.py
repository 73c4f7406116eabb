"""How a worker looks at the ready messages of a queue, and asks for some."""

from typing import NamedTuple


class Head(NamedTuple):
    """One of the first ready messages of a priority."""

    priority: int
    seq: int
    ready_at: float
    tenanted: bool


class Take(NamedTuple):
    """A part of a claim: the first messages of one priority and tenant after a position."""

    priority: int
    tenant: str
    after: int
    limit: int


class NextClaim(NamedTuple):
    """A claim that travels with a batch's commit, for up to `limit` rows or `room` bytes."""

    takes: list[Take]
    limit: int
    room: int


class Allowance(NamedTuple):
    """How many rows a source lets a worker claim."""

    now: float
    """Until some of those that it holds are settled."""
    ahead: int
    """Beyond those that can start."""
