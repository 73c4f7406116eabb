"""Carrying out the scheduler's commands that read and claim messages, and giving it the answers."""

from contextlib import suppress
from math import inf
from time import monotonic

from ferryq.errors import Cancelled
from ferryq.model.claims import Head
from ferryq.model.rows import Row
from ferryq.policy.scheduler.commands import (
    AdjustPermits,
    Claim,
    ClaimSuccessors,
    FindTenants,
    Peek,
    Reserve,
    SaveCrashes,
    TakePermit,
)
from ferryq.policy.scheduler.scheduler import Scheduler
from ferryq.storage.limits import Limiter
from ferryq.storage.order_keys import Successor
from ferryq.storage.source import Source
from ferryq.worker.meter import Meter
from ferryq.worker.plans import QueuePlan, WorkerPlan


class Claims:
    def __init__(
        self, scheduler: Scheduler, source: Source, plan: WorkerPlan, meter: Meter
    ) -> None:
        self._scheduler, self._source, self._meter = scheduler, source, meter
        self._queues, self._supervision = plan.queues, plan.supervision
        self._limiters = {
            name: Limiter(source.ready, name, it.limits, it.lump(it.limits.rate_per_tenant))
            for name, it in plan.queues.items()
            if it.limits.names
        }

    def peek(self, peek: Peek) -> None:
        queue, started_at = self._queues[peek.queue], monotonic()
        found = self._source.heads(queue.name, queue.kinds, peek.depth)
        seconds = monotonic() - started_at
        heads = [head for head in found if head.priority in peek.priorities]
        if heads and queue.limits.counts_places:
            self._limiters[queue.name].outranked(peek.pool, self._above(queue, heads, found))
        if queue.aging or queue.targets or self._meter.targets(queue.name):
            heads = self._with_true_ages(queue.name, heads)
        self._scheduler.peeked(peek, heads, seconds)

    def _above(self, queue: QueuePlan, own: list[Head], of_its_kinds: list[Head]) -> set[int]:
        """Give the priorities at which others could run messages more urgent than a pool's own."""
        heads = of_its_kinds if queue.kinds is None else self._source.heads(queue.name, None, 1)
        top = max(head.priority for head in own)
        paused = self._source.coordinator.declarations[queue.name].paused
        return {head.priority for head in heads if head.priority > top} - paused

    def _with_true_ages(self, queue: str, heads: list[Head]) -> list[Head]:
        """Heads come tenant by tenant, so the oldest message may be another tenant's."""
        tenanted = {head.priority for head in heads if head.tenanted}
        oldest = {priority: self._source.ready.oldest(queue, priority) for priority in tenanted}
        heads = [it._replace(ready_at=oldest.get(it.priority) or it.ready_at) for it in heads]
        now = self._source.database.now()
        for head in {head.priority: head for head in reversed(heads)}.values():
            self._meter.waited(queue, head.priority, now - head.ready_at, now)
        return heads

    def find_tenants(self, search: FindTenants) -> None:
        kinds = self._queues[search.queue].kinds
        if limiter := self._limiters.get(search.queue):
            found = limiter.tenants(kinds, search.priority, search.first, search.limit)
            self._scheduler.found_tenants(search, *found)
            return

        def tenants_from(first: str, limit: int) -> list[str]:
            return self._source.ready.tenants(search.queue, kinds, search.priority, first, limit)

        tenants = tenants_from(search.first, search.limit)
        if search.first and (missing := search.limit - len(tenants)):
            tenants += tenants_from("", missing)
        self._scheduler.found_tenants(search, list(dict.fromkeys(tenants)))

    def reserve(self, reserve: Reserve) -> None:
        source, queue = self._source, self._queues[reserve.queue]
        allowance = source.allowance(queue.name)
        granted, next_at = max(int(min(reserve.wanted, allowance.now)), reserve.least), -inf
        limiter = self._limiters.get(queue.name)
        if limiter and not (granted := limiter.claimable(reserve.pool, granted, reserve.seating)):
            next_at = limiter.look_again_at
        if (rate := queue.rate) and granted and not queue.longest_list:
            lump = queue.lump(rate)
            granted, next_at = source.coordinator.take_permits(queue.name, rate, granted, lump)
        self._scheduler.reserved(reserve, granted, next_at, allowance.ahead)

    def take_permit(self, take: TakePermit) -> None:
        rate = self._queues[take.queue].rate
        assert rate
        granted, next_at = self._source.coordinator.take_permits(take.queue, rate, 1)
        self._scheduler.permitted(take, bool(granted), next_at)

    def adjust_permits(self, adjust: AdjustPermits) -> None:
        source, queue = self._source, self._queues[adjust.queue]
        assert queue.rate
        next_at = source.coordinator.adjust_permits(queue.name, queue.rate, adjust.extra)
        self._scheduler.reserved(adjust, 0, next_at, source.allowance(queue.name).ahead)

    def claim(self, claim: Claim) -> None:
        queue = self._queues[claim.queue]
        # A plain handler's effects cannot be rolled back, so its claim must outlast a crash of a
        # database server that this process survives.
        limit = self._allowed(claim.limit)
        request, durable = (claim.takes, queue.kinds, limit, claim.room), queue.has_plain
        if not limit:
            rows = []
        elif limiter := self._limiters.get(queue.name):
            rows = limiter.claim(*request, claim.seating, durable=durable)
        else:
            rows = self._source.claim(queue.name, *request, durable=durable)
        self._scheduler.claimed(claim, self._counted(rows))

    def claim_successors(self, claim: ClaimSuccessors) -> None:
        kinds, now = self._queues[claim.queue].kinds, self._source.database.now()

        def may_follow(row: Successor) -> bool:
            return (
                row.priority in claim.priorities
                and (kinds is None or row.kind in kinds)
                and row.ready_at <= now
                and not row.crashes
                and row.size <= claim.room // claim.limit
            )

        ready, keys = self._source.ready, len(claim.heads)
        each = self._allowed(claim.limit + keys - 1) // keys
        rows = ready.claim_successors(claim.queue, claim.heads, each, may_follow) if each else []
        self._scheduler.claimed_successors(claim, self._counted(rows))

    def _allowed(self, wanted: int) -> int:
        """Keep within what a process that is to be recycled may still claim."""
        left = self._supervision.claims_left if self._supervision else None
        return wanted if left is None else min(wanted, left)

    def _counted(self, rows: list[Row]) -> list[Row]:
        if self._supervision and self._supervision.claims_left:
            self._supervision.claims_left -= self._allowed(len(rows))
        return rows

    def save_crashes(self, save: SaveCrashes) -> None:
        save.row.crashes = save.crashes
        with suppress(Cancelled):  # The next heartbeat finds that out too.
            self._source.save(save.queue, save.row)
