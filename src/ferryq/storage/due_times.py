"""Times that all workers share: a timer's next tick, and a throttled queue's next permit."""

from ferryq.storage.connection import Connection

TIMER, THROTTLE = "timer", "throttle"


def hold(connection: Connection, purpose: str, name: str, first: float) -> float:
    """Lock a time until the transaction ends, and read it. A new one starts at `first`."""
    return float(connection.fetch_value("due_times.hold", purpose=purpose, name=name, first=first))


def move(connection: Connection, purpose: str, name: str, to: float) -> None:
    """Change a time that this transaction holds."""
    connection.write("due_times.move", purpose=purpose, name=name, due_at=to)
