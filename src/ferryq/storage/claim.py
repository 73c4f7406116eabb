"""What a worker asks for when it claims messages."""

from dataclasses import dataclass

from ferryq.model.claims import Take
from ferryq.storage.connection import Kinds

NO_KIND = ""
"""Among a worker's kinds, this stands for the messages that have none."""


@dataclass(frozen=True)
class ClaimRequest:
    """Which ready messages of a queue to claim, and for whom."""

    token: int
    worker: int
    revision: int
    """The claim is refused unless the declarations are still at this revision."""
    queue: str
    takes: list[Take]
    kinds: Kinds
    limit: int
    byte_limit: int
    durable: bool = False


def is_selective(kinds: Kinds) -> bool:
    """Tell whether messages of these kinds can be found without reading any others."""
    return kinds is not None and NO_KIND not in kinds
