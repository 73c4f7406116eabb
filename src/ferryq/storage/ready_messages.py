"""The ready messages that the database holds, as one worker finds and claims them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from ferryq.errors import StorageError
from ferryq.model.claims import Head, NextClaim, Take
from ferryq.model.places import Limits, Seating
from ferryq.model.rows import Row
from ferryq.storage import counting, order_keys, settlement
from ferryq.storage.claim import ClaimRequest, is_selective
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.coordinator import CLAIMS_PER_WORKER, UNSYNCED, Coordinator
from ferryq.storage.errors import Busy, Outdated
from ferryq.storage.messages import message_table

AGED_TENANTS = 200
MOST_DOUBTFUL = 250
APART = Seating()


class ReadyMessages:
    """It makes each claim's token, and takes back the claims whose answers were lost."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.database = coordinator, coordinator.database
        self.limits: dict[str, Limits] = {}
        """Those of each queue that the worker claims through a `Limiter`."""
        self._numbers = count()
        self._doubtful: deque[int] = deque(maxlen=MOST_DOUBTFUL)
        self._has_new_doubt = False

    def heads(self, queue: str, kinds: Kinds, depth: int) -> list[Head]:
        """Give the first `depth` ready messages of each priority."""
        with self.database.connection() as connection:
            connection.catch_up()
            kinds = self.coordinator.own_kinds(connection, queue, kinds)
            return message_table(connection).heads(queue, kinds, depth)

    def tenants(self, queue: str, kinds: Kinds, priority: int, first: str, most: int) -> list[str]:
        """Give the tenants that have ready messages of a priority, by name from `first` on."""
        name = "messages.tenants_by_kind" if is_selective(kinds) else "messages.tenants"
        with self.database.connection() as connection:
            rows = connection.fetch(
                name, queue=queue, kinds=kinds, priority=priority, first=first, most=most
            )
        return [tenant for (tenant,) in rows]

    def oldest(self, queue: str, priority: int) -> float | None:
        """Tell when the longest-waiting of the tenants' first messages became ready."""
        with self.database.connection() as connection:
            return counting.oldest_of_tenants(connection, queue, priority, AGED_TENANTS)

    def claim(
        self, queue: str, takes: list[Take], kinds: Kinds, limit: int, room: int, *, durable: bool
    ) -> list[Row]:
        """Claim up to `limit` rows, stopping once their bodies fill `room` bytes."""
        if self._has_new_doubt:  # The rows of a lost claim come before any that this would take.
            self.release_doubtful()
            takes = [take._replace(after=0) for take in takes]
        with self.database.connection() as connection, self.new_claim() as token:
            return self.claim_as(token, connection, queue, takes, kinds, limit, room, durable)

    def claim_as(
        self,
        token: int,
        connection: Connection,
        queue: str,
        takes: list[Take],
        kinds: Kinds,
        limit: int,
        room: int,
        durable: bool,
    ) -> list[Row]:
        """Claim under a token, in the connection's transaction if it has one."""
        holder = token, self.coordinator.worker, self.coordinator.revision
        kinds = self.coordinator.own_kinds(connection, queue, kinds)
        request = ClaimRequest(*holder, queue, takes, kinds, limit, room, durable)
        if (rows := message_table(connection).claim(request)) is None:
            raise Outdated
        return rows

    def commit_and_claim(
        self, transaction: Any, queue: str, kinds: Kinds, claim: NextClaim
    ) -> list[Row] | None:
        """Commit a batch on PostgreSQL, with a claim behind it in the same round trip.

        Only the commit can raise. None means that the claim failed, or may have.
        """
        from ferryq.storage.postgres import claims

        with self.new_claim() as token:
            holder = token, self.coordinator.worker, self.coordinator.revision
            request = ClaimRequest(*holder, queue, claim.takes, kinds, claim.limit, claim.room)
            rows = claims.commit_and_claim(transaction, request)
        if rows is None:
            self._doubt(token)
        return rows

    def claim_successors(
        self,
        queue: str,
        heads: list[Row],
        each: int,
        may_follow: Callable[[order_keys.Successor], bool],
    ) -> list[Row]:
        """Claim the messages that follow some claimed ones under their order keys."""
        with self._doubting(heads[0].claim), self.coordinator.transaction(UNSYNCED) as connection:
            return order_keys.claim_successors(connection, queue, heads, each, may_follow)

    @contextmanager
    def new_claim(self, seating: Seating = APART) -> Iterator[int]:
        """Yield the token for a claim that the caller commits. It is odd for a shared place."""
        number = (2 * next(self._numbers) + seating.together) % CLAIMS_PER_WORKER
        token = seating.joins or self.coordinator.worker * CLAIMS_PER_WORKER + number
        with self._doubting(token):
            yield token

    @contextmanager
    def _doubting(self, token: int) -> Iterator[None]:
        """A claim may have committed although its answer never came."""
        try:
            yield
        except (Busy, Outdated):
            raise
        except StorageError:
            self._doubt(token)
            raise

    def _doubt(self, token: int) -> None:
        self._doubtful.append(token)
        self._has_new_doubt = True

    def release_doubtful(self) -> None:
        """Hand back whatever is held under the claims whose answers never came.

        The server may come to such a claim at any later time, so it is never taken for settled.
        """
        if not (tokens := list(self._doubtful)):
            return
        with self.database.connection() as connection:
            claims = tokens + [-token for token in tokens]  # A cancelled row's is negated.
            held = connection.fetch("settlement.held_among", claims=claims)
        for (token,) in held:
            with self.coordinator.transaction() as connection:
                settlement.release_claims(connection, token, token, lapsed=False)
        self._has_new_doubt = False
