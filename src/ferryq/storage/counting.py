"""How many messages a queue holds, and in what state.

No counter is kept, since every sender and worker would queue for it. Messages are counted in
segments that each lie together in one index. In a large table a sample first tells how long each
is; the short ones are then counted, and the sample speaks for those that would take too long.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ferryq.storage import order_keys, sampling
from ferryq.storage.link import Link
from ferryq.storage.rows import State

AFFORDABLE = 1_250_000
"""Index entries for one census on PostgreSQL. SQLite can afford twice as many."""
ROW_COST = 8
"""Reading a row costs about as much as this many entries."""
LEAST_SAMPLED = 25
"""A segment that the sample met less often than this has no estimate worth showing."""
MOST_PROBES, FINEST_SCALE = 60_000, 40
"""Bounds on the second sample, for when messages are spread over many segments."""
MOST_BLOCKED_KEYS = 10
MOST_TENANTS = 2000
LONGEST_LINE = AFFORDABLE // 2

# A message whose time has come is ready, even if no worker has yet moved it or its key's line.
SHOWN_AS = """
    case state when 0 then 'ready' when 1 then 'running' when 4 then 'dead'
    else case when ready_at > :now then 'delayed' else 'ready' end end
"""
SAMPLED = f"""
    select queue, state, {SHOWN_AS}, priority, count(*), count(parts), sum(parts - 1), min(ready_at)
    from ferryq_messages where seq in :seqs and state + 0 <> 1 group by 1, 2, 3, 4
"""
_READY = "ferryq_messages indexed by ferryq_ready where state = 0 and queue = name"
WAITING = (2, 3, 4)
_WAITING = f"""
    select queue, {SHOWN_AS}, priority, count(*), min(ready_at), null
    from ferryq_messages indexed by ferryq_waiting
    where queue in :in_{{state}} and state = {{state}} and state not in (0, 1) group by 1, 2, 3
"""
# One statement, so that a message that moves meanwhile is counted once.
COUNTS = f"""
    with recursive levels (name, level) as (
        select value, 101 from each(:queues) chosen
        union all
        select name, (
            select priority + 0 from {_READY} and priority < level order by priority desc limit 1
        ) from levels where level is not null
    )
    select name, 'ready', level,
        case when 'level ' || level || ' ' || name in :skipped then 0
        else (select count(*) from {_READY} and priority = level) end,
        (select min(ready_at) from (
            select ready_at from {_READY} and priority = level order by tenant, seq limit 16
        ) head),
        (select tenant from {_READY} and priority = level order by tenant desc limit 1)
    from levels where level <= 100
    union all
    select queue, 'running', priority, sum(coalesce(parts, 1)), min(ready_at), null
    from ferryq_messages where claim > -1 and queue || '' in :queues group by 1, 3
    union all
    {" union all ".join(_WAITING.format(state=state) for state in WAITING)}
    union all
    select queue, {SHOWN_AS}, priority, sum(parts - 1), null, null from ferryq_messages
    where queue in :sessions and parts is not null and state + 0 <> 1 group by 1, 2, 3
"""
_LEVEL = """
    ferryq_messages indexed by ferryq_ready where state = 0 and queue = :queue and priority = :level
"""
OLDEST_OF_TENANTS = f"""
    with recursive tenants (name, place) as (
        select (select tenant from {_LEVEL} order by tenant limit 1), 1
        union all
        select (select tenant from {_LEVEL} and tenant > name order by tenant limit 1), place + 1
        from tenants where name is not null and place < :most
    )
    select min((select ready_at from {_LEVEL} and tenant >= name order by tenant, seq limit 1))
    from tenants
"""
LONGEST_LINES = """
    select order_key from (
        select order_key from ferryq_messages
        where queue = :queue and state = 3 and state not in (0, 1) order by ready_at limit :few
    ) blocked group by order_key order by count(*) desc, order_key limit :most
"""
HEAD = f"""
    select (select count(*) from ({order_keys.IN_LINE} limit :most) line),
        state, ready_at, attempts, reason
    from ferryq_messages where seq = {order_keys.FIRST}
""".format(key=":key")
NAMES = """
    with recursive names (name) as (
        select (select queue from ferryq_{rows} order by queue limit 1)
        union all
        select (select queue from ferryq_{rows} and queue > name order by queue limit 1)
        from names where name is not null
    )
    select name from names where name > ''
"""


class BlockedKey(NamedTuple):
    key: str
    waiting: int
    """How many messages stand behind the key's first."""
    why: str


@dataclass
class Tally:
    counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By state's name and priority."""
    oldest: dict[int, float] = field(default_factory=dict)
    """When the oldest ready or running message of each priority became ready."""
    estimated: bool = False

    def add(self, state: str, priority: int, count: int, since: float | None) -> None:
        self.counts[state, priority] += count
        if state in ("ready", "running") and since is not None:
            self.oldest[priority] = min(since, self.oldest.get(priority, since))


@dataclass
class Segment:
    """What a sample says of one segment."""

    queue: str
    met: int = 0
    cost: float = 0
    findings: list[tuple[str, int, int, float | None]] = field(default_factory=list)


def census(link: Link, queues: list[str]) -> dict[str, Tally]:
    tallies = {queue: Tally() for queue in queues}
    queues, budget = list(tallies), AFFORDABLE * (2 if link.database.dialect == "sqlite" else 1)
    with sampling.by_index(link):
        skipped = _segments_to_estimate(link, set(queues), budget)
        waiting = {
            f"in_{state}": [queue for queue in queues if f"state {state} {queue}" not in skipped]
            for state in WAITING
        }
        rows = link.rows(
            COUNTS,
            queues=queues,
            skipped=list(skipped),
            sessions=[queue for queue in queues if f"sessions {queue}" not in skipped],
            now=link.database.now(),
            **waiting,
        )
        for queue, state, level, count, since, has_tenants in rows:
            tallies[queue].add(state, level, int(count), since)
            if has_tenants:
                since = link.value(OLDEST_OF_TENANTS, queue=queue, level=level, most=MOST_TENANTS)
                tallies[queue].add(state, level, 0, since)
    for segment in skipped.values():
        tallies[segment.queue].estimated = True
        for finding in segment.findings:
            tallies[segment.queue].add(*finding)
    return tallies


def _segments_to_estimate(link: Link, queues: set[str], budget: int) -> dict[str, Segment]:
    keys = sampling.keys(link)
    if len(keys) * ROW_COST <= budget:
        return {}
    segments = _sampled_segments(link, queues, sampling.sample(link, keys, sampling.PROBES))
    if (
        sum(segment.cost for segment in segments.values() if segment.met < LEAST_SAMPLED)
        <= 2 * budget
    ):
        return _too_long(segments, budget)
    # Too many segments to count, each met too seldom to estimate. The budget goes on a closer look.
    closer = sampling.sample(link, keys, min(MOST_PROBES, len(keys) // FINEST_SCALE))
    return _too_long(_sampled_segments(link, queues, closer), budget=0)


def _sampled_segments(link: Link, queues: set[str], sample: sampling.Sample) -> dict[str, Segment]:
    seqs, scale = sample
    segments: dict[str, Segment] = {}
    rows = link.rows(SAMPLED, seqs=seqs, now=link.database.now())
    for queue, state, shown, level, met, sessions, extra, since in rows:
        if queue not in queues:
            continue
        name, cost = (f"level {level}", 1) if state == State.READY else (f"state {state}", ROW_COST)
        for part, found, row_cost, messages in (
            (name, met, cost, met),
            ("sessions", sessions, ROW_COST, int(extra or 0)),
        ):
            segment = segments.setdefault(f"{part} {queue}", Segment(queue))
            segment.met += found
            segment.cost += found * scale * row_cost
            segment.findings.append((shown, level, round(messages * scale), since))
    return segments


def _too_long(segments: dict[str, Segment], budget: int) -> dict[str, Segment]:
    spent, skipped = 0.0, {}
    for name, segment in sorted(segments.items(), key=lambda item: item[1].cost):
        spent += segment.cost
        if spent > budget and segment.met >= LEAST_SAMPLED:
            skipped[name] = segment
    return skipped


def blocked_keys(link: Link, queue: str) -> list[BlockedKey]:
    """The longest lines among the messages that have been blocked the longest."""
    now = link.database.now()
    with sampling.by_index(link):
        keys = link.rows(LONGEST_LINES, queue=queue, few=sampling.FEW, most=MOST_BLOCKED_KEYS)
        lines = [
            BlockedKey(key, waiting, _why(state, ready_at - now, attempts, reason))
            for (key,) in keys
            for length, state, ready_at, attempts, reason in link.rows(
                HEAD, queue=queue, key=key, most=LONGEST_LINE
            )
            if (waiting := length - (state == State.BLOCKED))
        ]
    return sorted(lines, key=lambda line: (-line.waiting, line.key))


def _why(state: int, due_in: float, attempts: int, reason: str | None) -> str:
    if state == State.RUNNING:
        return "its first message is running"
    if due_in <= 0:
        return "its first message is waiting for a worker, or is paused"
    if attempts:
        return f"its first message retries in {due_in:.0f} s, after attempt {attempts}: {reason}"
    return f"its first message is delayed for {due_in:.0f} s more"


def queue_names(link: Link) -> list[str]:
    """Every queue that holds a message, has a declaration or was lately worked on."""
    held = ("messages where state = 0", "messages where state not in (0, 1)", "history where true")
    queries = [
        "select name from ferryq_declarations",
        "select queue from ferryq_messages where claim > -1",
        *(NAMES.format(rows=rows) for rows in held),
    ]
    with sampling.by_index(link):
        return sorted({name for query in queries for (name,) in link.rows(query)})
