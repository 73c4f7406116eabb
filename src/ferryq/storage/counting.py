"""How many messages a queue holds, and in what state."""

from collections import Counter
from typing import NamedTuple

from ferryq.storage.browsing import IN_STATE
from ferryq.storage.link import Link
from ferryq.storage.rows import State

MOST_BLOCKED_KEYS = 10

# A message whose time has come is ready, even if no worker has yet moved it or its key's line.
SHOWN_AS = """
    case state when 0 then 'ready' when 1 then 'running' when 4 then 'dead'
    else case when ready_at > :now then 'delayed' else 'ready' end end
"""
# One statement, so that a message that moves meanwhile is counted once.
COUNTS = f"""
    select 'ready', priority, count(*) from ferryq_messages
    where {IN_STATE[State.READY]} group by priority
    union all
    select 'running', priority, count(*) from ferryq_messages
    where {IN_STATE[State.RUNNING]} group by priority
    union all
    select shown, priority, count(*) from (
        select {SHOWN_AS} as shown, priority from ferryq_messages where queue = :queue and state > 1
    ) waiting group by shown, priority
    union all
    select shown, priority, sum(parts - 1) from (
        select {SHOWN_AS} as shown, priority, parts from ferryq_messages
        where queue = :queue and parts is not null
    ) sessions group by shown, priority
"""
LONGEST_LINES = """
    select order_key, count(*) from ferryq_messages
    where queue = :queue and order_key is not null and state <> 4
    group by order_key having count(*) > 1 order by count(*) desc, order_key limit :most
"""
HEAD = """
    select state, ready_at, attempts, reason from ferryq_messages
    where queue = :queue and order_key = :key order by state, seq limit 1
"""


class BlockedKey(NamedTuple):
    key: str
    waiting: int
    """How many messages stand behind the key's first."""
    why: str


def counts(link: Link, queue: str) -> Counter[tuple[str, int]]:
    """By state's name and priority."""
    found: Counter[tuple[str, int]] = Counter()
    for state, priority, count in link.rows(COUNTS, queue=queue, now=link.database.now()):
        found[state, priority] += int(count)
    return found


def blocked_keys(link: Link, queue: str) -> list[BlockedKey]:
    now = link.database.now()
    return [
        BlockedKey(key, length - 1, _why(state, ready_at - now, attempts, reason))
        for key, length in link.rows(LONGEST_LINES, queue=queue, most=MOST_BLOCKED_KEYS)
        for state, ready_at, attempts, reason in link.rows(HEAD, queue=queue, key=key)
    ]


def _why(state: int, due_in: float, attempts: int, reason: str | None) -> str:
    if state == State.RUNNING:
        return "its first message is running"
    if due_in <= 0:
        return "its first message is waiting for a worker"
    if attempts:
        return f"its first message retries in {due_in:.0f} s, after attempt {attempts}: {reason}"
    return f"its first message is delayed for {due_in:.0f} s more"


def queue_names(link: Link) -> list[str]:
    """Every queue that holds a message, has a declaration or was lately worked on."""
    names = {name for (name,) in link.rows("select name from ferryq_declarations")}
    names |= {n for (n,) in link.rows("select queue from ferryq_messages where claim is not null")}
    for rows in ("messages where state = 0", "messages where state > 1", "history where true"):
        following = f"select queue from ferryq_{rows} and queue > :name order by queue limit 1"
        name = ""
        while name := link.value(following, name=name):
            names.add(name)
    return sorted(names)
