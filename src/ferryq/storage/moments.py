"""Moments that all workers share: a timer's next tick, and a throttled queue's next permit."""

from ferryq.storage.link import Link

TIMER, THROTTLE = "timer", "throttle"


def hold(link: Link, purpose: str, name: str, first: float) -> float:
    """Lock a moment until the transaction ends, and read it. A new one starts at `first`."""
    held = link.value(
        """
        insert into ferryq_moments as moment values (:purpose, :name, :first)
        on conflict (purpose, name) do update set due_at = moment.due_at returning due_at
        """,
        purpose=purpose,
        name=name,
        first=first,
    )
    return float(held)


def move(link: Link, purpose: str, name: str, to: float) -> None:
    sql = "update ferryq_moments set due_at = :to where purpose = :purpose and name = :name"
    link.run(sql, purpose=purpose, name=name, to=to)
