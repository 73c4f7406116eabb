"""How many messages to take at once, from what handling and committing have cost so far."""

from math import sqrt

from ferryq.model.limits import LARGEST_BATCH

FIRST_SIZE = 16
GROWTH = 8
OVERHEAD_SHARE = 0.02
DEADLINE_SHARE = 0.1
LOOKAHEAD = 0.005
MOST_AHEAD = 1000
WARY_FOR, MOST_AHEAD_WHILE_WARY = 0.25, 90
NEVER_WAITS = 0.00002
# Above this share of a core, what more threads compute goes on handing each other the GIL.
BUSY_SHARE, SHARE_MEASURED_OVER = 0.6, 0.025
FIRST_WIDTH = 2


class Average:
    """A mean that favours recent values."""

    def __init__(self) -> None:
        self.value: float | None = None

    def add(self, value: float) -> float:
        self.value = value if self.value is None else 0.75 * self.value + 0.25 * value
        return self.value


class AutoSize:
    """The size for `batch="auto"`: as small as it can be while commits cost next to nothing."""

    def __init__(self, deadline: float) -> None:
        self.size = FIRST_SIZE
        self.longest = deadline * DEADLINE_SHARE
        self._handling, self._overhead = Average(), Average()
        self._messages = self._aborts = 0.0

    def aborted(self) -> None:
        self._aborts += 1

    def committed(self, messages: int, handling: float, overhead: float) -> None:
        each = max(self._handling.add(handling / messages), 1e-7)
        fixed = self._overhead.add(overhead)
        fading = 0.9995**messages
        self._messages = self._messages * fading + messages
        self._aborts *= fading
        best = min(fixed / each / OVERHEAD_SHARE, self.longest / each, LARGEST_BATCH)
        if self._aborts > 0.01:
            # A message costs fixed/n in commits and about n·each·failures/2 in work redone.
            best = min(best, sqrt(2 * fixed * self._messages / (each * self._aborts)))
        self.size = max(1, min(round(best), GROWTH * self.size))


class Width:
    """How many concurrent batches keep one core busy. More would only contend for the GIL."""

    def __init__(self) -> None:
        self.most = FIRST_WIDTH
        self._peak = 0
        self._steady = self._processor = 0.0

    def observe(self, open_batches: int, steady: float, processor: float) -> None:
        """Take note of the open batches, the time, and the time that the process has computed."""
        self._peak = max(self._peak, open_batches)
        if self._peak:
            if (elapsed := steady - self._steady) < SHARE_MEASURED_OVER:
                return
            share = max((processor - self._processor) / elapsed, 0.001)
            self.most = max(1, round(self._peak * BUSY_SHARE / share))
        self._peak, self._steady, self._processor = 0, steady, processor


class Pace:
    """How far to claim ahead: only what would start very soon anyway."""

    def __init__(self) -> None:
        self._messages = self._seconds = self._wary_for = 0.0
        self._seen = 0

    def observe(self, messages: int, seconds: float) -> None:
        self._messages = 0.9 * self._messages + messages
        self._seconds = 0.9 * self._seconds + seconds
        self._seen += messages
        self._wary_for -= seconds

    def stalled(self) -> None:
        self._messages = self._seconds = 0.0
        self.interrupted()

    def interrupted(self) -> None:
        """Claim little for a while, since more urgent work or more retries may follow."""
        self._seen, self._wary_for = 0, WARY_FOR

    def ahead(self, slots: int) -> int:
        if not self._seconds:
            return 0
        soon = int(LOOKAHEAD * slots * self._messages / self._seconds)
        most = MOST_AHEAD_WHILE_WARY if self._wary_for > 0 else MOST_AHEAD
        return min(soon, self._seen // 2, most)

    @property
    def never_waits(self) -> bool:
        return self.quick(1, within=NEVER_WAITS)

    def quick(self, messages: int, within: float) -> bool:
        return self._seconds * messages < within * self._messages
