"""The server's clock, as this process follows it."""

from time import monotonic

from ferryq.storage.connection import Connection


class Clock:
    """Runs on from the server's last known time, which is trusted for `holds` seconds."""

    def __init__(self, holds: float = 60.0) -> None:
        self.is_known, self._holds = False, holds
        self._offset = self._seen_at = 0.0

    def now(self) -> float:
        """Give the server's time."""
        return monotonic() + self._offset

    def is_old(self) -> bool:
        """Tell whether it is time to compare the two clocks again."""
        return monotonic() - self._seen_at > self._holds

    def read(self, connection: Connection) -> None:
        """Set the clock, at the cost of a round trip."""
        asked_at = monotonic()
        server_time = connection.fetch_value("database.clock")
        self._seen_at = monotonic()
        self._offset, self.is_known = server_time - (asked_at + self._seen_at) / 2, True

    def follow(self, server_time: float, asked_at: float) -> None:
        """Move as little as agrees with a time that the server has given since `asked_at`.

        That is a monotonic time, so threads that ask at once do not each make the same correction.
        """
        self._seen_at = monotonic()
        self._offset = min(max(self._offset, server_time - self._seen_at), server_time - asked_at)
