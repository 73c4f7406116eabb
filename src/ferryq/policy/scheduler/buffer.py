"""Messages that are claimed but not started. It is all that the scheduler shares with slots."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from math import inf
from operator import attrgetter

from ferryq.model.claims import NextClaim
from ferryq.model.priority import band
from ferryq.model.rows import Row
from ferryq.policy.batching import BatchPlan

Predicate = Callable[[Row], bool]


class PrefetchBuffer:
    """Rows in the order in which they should run. Any thread may call it."""

    def __init__(self, urgency: Callable[[Row], int], is_transacted: Predicate | None) -> None:
        """`is_transacted` is needed only if the queue has both transacted and plain handlers."""
        self.barrier = -inf
        """The urgency of work that is waiting for a slot. Slots stop at any row below it."""
        self.low_water = -1
        """The length at which a slot wakes the scheduler, to claim more."""
        self._urgency, self._is_transacted = urgency, is_transacted
        self._rows: deque[Row] = deque()
        self._next_claim: NextClaim | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._rows)

    def first(self) -> Row | None:
        with self._lock:
            return self._rows[0] if self._rows else None

    def last(self) -> Row | None:
        with self._lock:
            return self._rows[-1] if self._rows else None

    def rows(self) -> list[Row]:
        with self._lock:
            return list(self._rows)

    def is_below(self, row: Row, urgency: float) -> bool:
        """Whether a row is less urgent than that, even with what it has gained by waiting."""
        return row.priority < urgency and self._urgency(row) < urgency

    def first_below(self, urgency: float, within: int) -> tuple[int, Row | None]:
        """Find a less urgent row among the first few. Give how many are ahead of it, and it."""
        with self._lock:
            for place, row in enumerate(islice(self._rows, within) if urgency > -inf else ()):
                if row.priority < urgency and self._urgency(row) < urgency:
                    return place, row
            return len(self._rows), None

    # Taking

    def take_plain(self, accepts: Predicate | None, on_low: Callable[[], None]) -> Row | None:
        """Take the next row, unless it is behind the barrier or is not accepted."""
        rows = self._rows
        with self._lock:
            if not rows or (accepts and not accepts(rows[0])):
                return None
            if rows[0].priority < self.barrier and self._urgency(rows[0]) < self.barrier:
                return None
            row = rows.popleft()
        if len(rows) == self.low_water:
            on_low()
        return row

    def take_first(self, wanted: Predicate) -> Row | None:
        """Take the first row that is wanted, wherever it stands."""
        with self._lock:
            for place, row in enumerate(self._rows):
                if wanted(row):
                    del self._rows[place]
                    return row
        return None

    def take_some(self, wanted: Predicate, most: int) -> list[Row]:
        """Take the first rows that are wanted, wherever they stand."""
        taken: list[Row] = []
        passed: list[Row] = []
        with self._lock:
            while self._rows and len(taken) < most:
                row = self._rows.popleft()
                (taken if wanted(row) else passed).append(row)
            self._rows.extendleft(reversed(passed))
        return taken

    def take_batch(self, plan: BatchPlan, *, only_if_full: bool = False) -> list[Row]:
        """Take the transacted rows at the front, as many as one batch may hold."""
        with self._lock:
            rows = list(islice(self._rows, plan.size))
            if only_if_full and len(rows) < plan.size:
                return []
            is_uniform = not (self._is_transacted or any(map(attrgetter("parts"), rows)))
            if not (is_uniform and plan.most_of_lower_band >= len(rows)):
                del rows[self._batch_length(rows, plan) :]
            for _ in rows:
                self._rows.popleft()
        return rows

    def _batch_length(self, rows: list[Row], plan: BatchPlan) -> int:
        room = plan.size
        for place, row in enumerate(rows):
            if self._is_transacted and not self._is_transacted(row):
                return place
            size = row.parts or 1
            lower_band = row.priority < rows[0].priority and band(row.priority) != band(
                rows[0].priority
            )
            would_delay = lower_band and min(room, len(rows) - place) > plan.most_of_lower_band
            if place and (size > room or would_delay):
                return place
            room -= size
        return len(rows)

    def take_all(self, wanted: Predicate | None = None) -> list[Row]:
        """Take every row that is wanted, or simply every row."""
        with self._lock:
            taken = list(filter(wanted, self._rows))
            kept = [row for row in self._rows if not wanted(row)] if wanted else []
            self._rows.clear()
            self._rows.extend(kept)
        return taken

    def take_next_claim(self) -> NextClaim | None:
        """Take the claim that the scheduler has left for a commit to carry."""
        with self._lock:
            claim, self._next_claim = self._next_claim, None
        return claim

    # Adding

    def leave_next_claim(self, claim: NextClaim) -> None:
        with self._lock:
            self._next_claim = claim

    def append(self, rows: Sequence[Row]) -> None:
        with self._lock:
            self._rows.extend(rows)

    def merge(self, rows: Sequence[Row]) -> None:
        """Put each new row ahead of the less urgent. Neither old nor new rows change order."""
        merged = []
        with self._lock:
            for row in rows:
                while self._rows and self._urgency(self._rows[0]) >= self._urgency(row):
                    merged.append(self._rows.popleft())
                merged.append(row)
            self._rows.extendleft(reversed(merged))

    def put_back(self, rows: Sequence[Row]) -> None:
        """Return rows to the front, behind only more urgent ones that have come meanwhile."""
        if not rows:
            return
        urgency, keys = self._urgency(rows[0]), {row.order_key for row in rows if row.order_key}
        ahead = []
        with self._lock:
            while self._rows and self._urgency(first := self._rows[0]) > urgency:
                if first.order_key in keys:
                    break
                ahead.append(self._rows.popleft())
            self._rows.extendleft(reversed([*ahead, *rows]))
