"""How many messages a queue holds, and in what state.

No counter is kept, since every sender and worker would queue for it. Messages are counted in groups
that each lie together in one index, and each count stops at a cap. If any does, one sample of the
table tells how large those groups are. They are then counted in full if that is affordable, and
otherwise the sample speaks for them.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from ferryq.model.states import State
from ferryq.model.stats import BlockedKey
from ferryq.storage import order_keys, sampling
from ferryq.storage.connection import Connection, atomically

AFFORDABLE = 1_250_000
"""How many index entries one census may read."""
ROW_COST = 8
"""Reading a row costs about as much as this many entries. Only ready messages need no rows read."""
MOST_BLOCKED_KEYS = 10
MOST_TENANTS = 2000


@dataclass
class Tally:
    """What one queue holds."""

    counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The number of messages for each state's name and priority."""
    oldest: dict[int, float] = field(default_factory=dict)
    """When the oldest ready or running message of each priority became ready."""
    estimated: bool = False

    def add(self, state: str, priority: int, count: int, since: float | None) -> None:
        """Count more messages, of which the oldest has been in its state `since` then."""
        self.counts[state, priority] += count
        if state in ("ready", "running") and since is not None:
            self.oldest[priority] = min(since, self.oldest.get(priority, since))


class Group(NamedTuple):
    """A queue's ready messages of one priority, or all that are in another state."""

    queue: str
    state: int | None
    """It is None for the queue's sessions, which are counted again for the messages in them."""
    priority: int | None

    @classmethod
    def of(cls, queue: str, state: int | None, priority: int) -> "Group":
        return cls(queue, state, priority if state == State.READY else None)

    @property
    def row_cost(self) -> int:
        return 1 if self.state == State.READY else ROW_COST


@contextmanager
def by_index(connection: Connection) -> Iterator[None]:
    """Hold PostgreSQL to the indexes, as Ferryq's own transactions do. Statistics mislead it."""
    needless = connection.database.single_writer or connection.in_transaction
    with nullcontext() if needless else atomically(connection):
        yield


def census(
    connection: Connection, queues: list[str], affordable: int = AFFORDABLE
) -> dict[str, Tally]:
    """Count the messages of each queue, as exactly as reading that many index entries allows."""
    queues = list(dict.fromkeys(queues))
    with by_index(connection):
        # The cap leaves room for ten long groups in each queue.
        cap = max(affordable // 1000, affordable // 10 // max(5, len(queues)))
        tallies, capped = _count(connection, queues, cap)
        if not capped:
            return tallies
        estimates, cost = _estimate(connection, capped)
        if cost <= affordable:
            tallies, capped = _count(connection, queues, 2 * affordable)
    for queue in {group.queue for group in capped}:
        tallies[queue].estimated = True
        # What was counted is a floor under the estimate.
        tallies[queue].counts |= estimates.get(queue, Counter())
    return tallies


def _count(
    connection: Connection, queues: list[str], cap: int
) -> tuple[dict[str, Tally], set[Group]]:
    """Give the tallies, and the groups whose counts stopped at the cap."""
    tallies = {queue: Tally() for queue in queues}
    read: Counter[Group] = Counter()
    now, row_cap = connection.database.now(), cap // ROW_COST
    found = connection.fetch("counting.census", queues=queues, now=now, entries=cap, rows=row_cap)
    for queue, state, is_due, priority, rows, messages, since, has_tenants in found:
        if has_tenants:
            since = oldest_of_tenants(connection, queue, priority, MOST_TENANTS)
        tallies[queue].add(_shown_as(state, is_due), priority, int(messages), since)
        read[Group.of(queue, state, priority)] += rows
    return tallies, {group for group, rows in read.items() if rows >= cap // group.row_cost}


def _estimate(
    connection: Connection, groups: set[Group]
) -> tuple[dict[str, Counter[tuple[str, int]]], float]:
    """Give estimates of the counts that these groups add to, and the cost of exact ones."""
    seqs, scale = sampling.sample(sampling.keys(connection))
    sampled = connection.fetch("counting.sampled", seqs=seqs, now=connection.database.now())
    estimates: dict[str, Counter[tuple[str, int]]] = {group.queue: Counter() for group in groups}
    cost = 0.0
    for queue, state, is_due, priority, rows, messages in sampled:
        group = Group.of(queue, state, priority)
        has_sessions = messages > rows and Group(queue, None, None) in groups
        if group in groups or has_sessions:
            estimates[queue][_shown_as(state, is_due), priority] += round(int(messages) * scale)
            cost += rows * scale * (ROW_COST if has_sessions else group.row_cost)
    return estimates, cost


def _shown_as(state: int | None, is_due: bool) -> str:
    """A message whose time has come is ready, even if no worker has moved it or its key's line."""
    if state in (State.RUNNING, State.DEAD):
        return State(state).name.lower()
    return "ready" if is_due or state == State.READY else "delayed"


def oldest_of_tenants(connection: Connection, queue: str, priority: int, most: int) -> float | None:
    """Give when the longest-waiting of the first tenants' first messages became ready."""
    since: float | None = connection.fetch_value(
        "messages.oldest_of_tenants", queue=queue, priority=priority, most=most
    )
    return since


def blocked_keys(connection: Connection, queue: str) -> list[BlockedKey]:
    """Give the longest lines among the messages that have been blocked the longest."""
    now, lines = connection.database.now(), []
    with by_index(connection):
        keys = connection.fetch(
            "counting.longest_lines", queue=queue, rows=sampling.FEW, most=MOST_BLOCKED_KEYS
        )
        firsts = order_keys.firsts(connection, queue, [key for (key,) in keys]) if keys else {}
        for key, first in firsts.items():
            for state, ready_at, attempts, reason, length in connection.fetch(
                "counting.line", queue=queue, key=key, first=first, most=AFFORDABLE // 2
            ):
                if waiting := length - (state == State.BLOCKED):
                    why = _why(state, ready_at - now, attempts, reason)
                    lines.append(BlockedKey(key, waiting, why))
    return sorted(lines, key=lambda line: (-line.waiting, line.key))


def _why(state: int, due_in: float, attempts: int, reason: str | None) -> str:
    if state == State.RUNNING:
        return "its first message is running"
    if due_in <= 0:
        return "its first message is waiting for a worker, or is paused"
    if attempts:
        return f"its first message retries in {due_in:.0f} s, after attempt {attempts}: {reason}"
    return f"its first message is delayed for {due_in:.0f} s more"


def queue_names(connection: Connection) -> set[str]:
    """Name every queue that holds a message, has a declaration or was lately worked on."""
    return {name for (name,) in connection.fetch("counting.queue_names")}
