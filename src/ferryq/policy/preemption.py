"""When a plain handler at a checkpoint lends its slot to more urgent work."""

from collections.abc import Iterable

from ferryq.policy.ordering import Rank

PATIENCE = 1.0


def should_lend(own: Rank, running: Iterable[Rank], waiting: Rank, waited: float) -> bool:
    """The least urgent handler yields first, unless it is slow to reach a checkpoint."""
    return waiting > own and (waited >= PATIENCE or all(own <= other for other in running))


def should_resume(paused: Rank, waiting: Rank) -> bool:
    return waiting <= paused
