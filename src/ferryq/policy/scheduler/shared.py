"""What all the pools of one scheduler have in common."""

from dataclasses import dataclass, field
from math import inf

from ferryq.model.limits import CLAIMED_BYTES
from ferryq.policy.scheduler.commands import Release
from ferryq.policy.scheduler.slot import Slot
from ferryq.policy.scheduler.suspects import Suspects


@dataclass
class Clock:
    """The time as the scheduler was last told it, and when it wants its next tick."""

    steady: float = 0.0
    """Monotonic seconds, for the scheduler's own intervals."""
    database: float = 0.0
    """The database's time, which messages and rate limits go by."""
    processor: float = 0.0
    """For how long the threads of this process have computed."""
    wake_at: float = inf

    def wake_in(self, seconds: float) -> None:
        self.wake_at = min(self.wake_at, self.steady + seconds)


@dataclass
class WriteLock:
    """This worker's turns at a database that has only one writer. Otherwise it is always free."""

    exclusive: bool
    holder: Slot | None = None
    rest: float = 0.0
    """For how long the database is being left to the application, apart from urgent work."""

    def request(self) -> bool:
        """Tell whether the worker can write now. If not, ask its open batch to commit soon."""
        if self.holder:
            self.holder.write_lock_wanted = True
        return self.holder is None


@dataclass
class Shared:
    write_lock: WriteLock
    clock: Clock = field(default_factory=Clock)
    suspects: Suspects = field(default_factory=Suspects)
    releases: list[Release] = field(default_factory=list)
    """Decided, and yet to be given to the worker."""
    held_bytes: dict[object, int] = field(default_factory=dict)
    """About how much memory the claimed bodies of each pool's queues take."""

    def room_for_claim(self) -> int:
        """Drivers and decoders hold copies for a moment, so one claim gets a part of the bytes."""
        return max(1, min(CLAIMED_BYTES // 4, CLAIMED_BYTES - sum(self.held_bytes.values())))
