"""Claiming within a queue's limits across workers, and telling who is at them."""

from collections import Counter, defaultdict
from math import inf
from time import monotonic
from typing import Literal, NamedTuple

import msgspec

from ferryq.model.claims import Take
from ferryq.model.places import Limits, Places, Seating, rows_for
from ferryq.model.rows import Row
from ferryq.policy.courtesy import LEFT_FOR, Courtesy, Owner
from ferryq.storage import permits
from ferryq.storage.connection import Connection, Kinds
from ferryq.storage.coordinator import UNSYNCED
from ferryq.storage.options import WORKERS
from ferryq.storage.ready_messages import ReadyMessages

# A freed place is announced. This is for when that notification is lost.
LOOK_AGAIN_AFTER = 1.0
# A search that passes thousands of tenants in vain gets a fifth of the worker's time.
COSTLY_SEARCH, SEARCH_SPACING = 0.02, 4
MANY_TENANTS = 500
FORGET_PERMITS_EVERY = 60.0


class Limiter:
    """One worker's claims of one queue that has limits.

    It looks without a lock, so as to plan a claim that is likely to succeed. The claim itself
    counts again, under a lock that all workers take.
    """

    def __init__(self, ready: ReadyMessages, queue: str, limits: Limits, lump: int) -> None:
        """`lump` is how many permits a tenant may take at once, and then wait for."""
        self._ready, self._database = ready, ready.database
        self._queue, self._limits, self._lump = queue, limits, lump
        self._places = Places(limits)
        self._courtesies: defaultdict[str, Courtesy] = defaultdict(Courtesy)
        self._left: list[Owner] = []
        self._no_search_until: dict[int, float] = {}
        self._forget_at = 0.0
        ready.limits[queue] = limits
        ready.coordinator.details["limits"] = ready.limits

    @property
    def look_again_at(self) -> float:
        """When to ask again for a place that has just been refused."""
        return self._database.now() + (LEFT_FOR if self._left else LOOK_AGAIN_AFTER)

    def outranked(self, pool: str, priorities: set[int]) -> None:
        """Note the priorities whose ready messages a pool cannot run, and should let go first."""
        wanted: set[Owner] = {None} if priorities and self._limits.max_running else set()
        for priority in priorities if self._limits.max_running_per_tenant else ():
            wanted.update(self._ready.tenants(self._queue, None, priority, "", MANY_TENANTS))
        self._courtesies[pool].wanted = wanted

    def claimable(self, pool: str, wanted: int, seating: Seating) -> int:
        """Tell how many of the wanted rows there are places for. Each claim starts with this."""
        with self._database.connection() as connection:
            self._places = _places(connection, self._queue, self._limits, seating.joins)
        self._left = self._courtesies[pool].leaves(self._places, monotonic())
        self._places.taken.update(self._left)
        return rows_for(self._places.free(), wanted, seating)

    def tenants(
        self, kinds: Kinds, priority: int, first: str, most: int
    ) -> tuple[list[str], float]:
        """Find tenants that have ready messages and are below their limits, going round.

        Also give the time at which one that was passed over may be worth another look.
        """
        started_at, now = monotonic(), self._database.now()
        if (wait := self._no_search_until.get(priority, 0) - started_at) > 0:
            return [], now + wait
        found: dict[str, None] = {}
        look_again_at, passed = inf, 0
        for start, end in [(first, None), ("", first)] if first else [("", None)]:
            size = most - len(found) + min(len(self._places.taken), MANY_TENANTS)
            while size and len(found) < most:
                page = self._ready.tenants(self._queue, kinds, priority, start, size)
                names = [name for name in page if end is None or name < end]
                for name, free_at in self._free_at(names, now).items():
                    if free_at <= now:
                        found[name] = None
                    else:
                        look_again_at, passed = min(look_again_at, free_at), passed + 1
                if len(names) < size:
                    break
                start, size = page[-1] + "\x01", 2 * size + 16
        if passed > MANY_TENANTS and len(found) < most:
            seconds = min(monotonic() - started_at, LOOK_AGAIN_AFTER)
            if seconds > COSTLY_SEARCH:
                self._no_search_until[priority] = monotonic() + SEARCH_SPACING * seconds
        return list(found)[:most], look_again_at

    def _free_at(self, tenants: list[str], now: float) -> dict[str, float]:
        with self._database.connection() as connection:
            spent = self._permits(connection, tenants)
        has_place, later = self._places.free, self.look_again_at
        return {it: spent.get(it, now) if has_place(it) else later for it in tenants}

    def claim(
        self,
        takes: list[Take],
        kinds: Kinds,
        limit: int,
        room: int,
        seating: Seating,
        *,
        durable: bool,
    ) -> list[Row]:
        """Claim as much of the takes as the limits allow."""
        ready, queue = self._ready, self._queue
        options = WORKERS if durable and not self._database.single_writer else UNSYNCED
        with (
            ready.new_claim(seating) as token,
            ready.coordinator.transaction(options) as connection,
        ):
            places = _places(connection, queue, self._limits, seating.joins, locks=True)
            places.taken.update(self._left)
            spent = self._permits(connection, [take.tenant for take in takes])
            now = self._database.now()
            takes = self._allowed(takes, places, spent, now, seating)
            if not (takes and (limit := rows_for(places.free(), limit, seating))):
                return []
            rows = ready.claim_as(token, connection, queue, takes, kinds, limit, room, durable)
            self._spend(connection, rows, spent)
        if not seating.together:
            places.taken.update([None] * len(rows) + [row.tenant for row in rows])
        self._places = places
        return rows

    def _allowed(
        self,
        takes: list[Take],
        places: Places,
        spent: dict[str, float],
        now: float,
        seating: Seating,
    ) -> list[Take]:
        """Cut the takes down to each tenant's places and permits."""
        rate, allowed, planned = self._limits.rate_per_tenant, [], Counter[str]()
        for take in takes:
            if tenant := take.tenant:
                # Under weights a tenant may have a take of each band.
                most = rows_for(places.free(tenant), planned[tenant] + take.limit, seating)
                if rate:
                    most, _ = rate.grant(spent.get(tenant, 0.0), now, most, self._lump)
                if (most := most - planned[tenant]) <= 0:
                    continue
                planned[tenant] += most
                take = take if most == take.limit else take._replace(limit=most)
            allowed.append(take)
        return allowed

    def _permits(self, connection: Connection, tenants: list[str]) -> dict[str, float]:
        has_rate = self._limits.rate_per_tenant
        return permits.spent_until(connection, self._queue, tenants) if has_rate else {}

    def _spend(self, connection: Connection, rows: list[Row], spent: dict[str, float]) -> None:
        if rate := self._limits.rate_per_tenant:
            permits.spend(connection, self._queue, rate, rows, spent)
            if monotonic() >= self._forget_at:
                self._forget_at = monotonic() + FORGET_PERMITS_EVERY
                permits.forget_old(connection, self._queue)


def _places(
    connection: Connection, queue: str, limits: Limits, leaving_out: int = 0, *, locks: bool = False
) -> Places:
    if not limits.counts_places:
        if locks:
            connection.fetch("limits.lock", queue=queue)
        return Places(limits)
    taken = dict(
        connection.fetch(
            "limits.places",
            queue=queue,
            leaving_out=leaving_out,
            by_tenant=bool(limits.max_running_per_tenant),
            locks=locks,
        )
    )
    return Places(limits, Counter(taken))


class Reached(NamedTuple):
    """A limit that allows no more just now."""

    setting: Literal["max_running", "max_running_per_tenant", "rate_per_tenant"]
    tenant: str | None
    """The tenant that is at it, or None if the whole queue is."""
    running: int | None = None
    """How many places are taken."""
    until: float | None = None
    """When the next permit is due, on the database's clock."""


class _Details(msgspec.Struct):
    limits: dict[str, Limits] = {}


def declared(connection: Connection) -> dict[str, Limits]:
    """Give the limits of each queue that has any, as its registered workers follow them."""
    rows = connection.fetch("limits.details_of_workers")
    each = (msgspec.json.decode(details, type=_Details).limits for (details,) in rows)
    return {queue: limits for limited in each for queue, limits in limited.items()}


def reached(connection: Connection, queue: str, limits: Limits, most: int = 100) -> list[Reached]:
    """List the limits that allow no more: the queue's own, and then up to `most` tenants'."""
    places = _places(connection, queue, limits)
    tenants = [
        Reached("max_running_per_tenant", tenant, running=places.taken[tenant])
        for tenant in sorted(filter(None, places.taken))
        if not places.free(tenant)
    ]
    if limits.rate_per_tenant:
        now = connection.database.now()
        rows = connection.fetch("limits.out_of_permits", queue=queue, now=now, most=most)
        tenants += [Reached("rate_per_tenant", tenant, until=until) for tenant, until in rows]
    own = [] if places.free() else [Reached("max_running", None, running=places.taken[None])]
    return own + tenants[:most]
