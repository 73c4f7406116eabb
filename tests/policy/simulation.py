"""A worker with no threads, database or clock: it plays the scheduler's commands against lists."""

from collections import Counter, defaultdict
from itertools import count
from math import inf

from ferryq.model.claims import Head
from ferryq.model.places import Limits, Places, Seating, rows_for, shares_place
from ferryq.model.priority import ALL
from ferryq.model.rows import Failure, Row
from ferryq.model.settings import Bounds
from ferryq.policy.batching import Rules
from ferryq.policy.scheduler import commands
from ferryq.policy.scheduler.lists import ListRules
from ferryq.policy.scheduler.plans import PoolPlan, QueueTraits
from ferryq.policy.scheduler.scheduler import Scheduler
from ferryq.policy.scheduler.slot import Commit, Outcome, Rollback

PERMIT_INTERVAL = 0.01
WRITES = (
    commands.Claim,
    commands.Reserve,
    commands.TakePermit,
    commands.AdjustPermits,
    commands.SaveCrashes,
)


def plain(name="orders", **options):
    return QueueTraits(name, **options)


def transacted(name="orders", rules=None, **options):
    return QueueTraits(name, rules or Rules(), False, lambda row: True, **options)


def mixed(name="orders", rules=None, **options):
    return QueueTraits(name, rules or Rules(), True, lambda row: row.kind == "write", **options)


def lists(size, linger=0.0, kinds=(None, "write", "mail")):
    """Give the options of a queue in which these kinds have a plain handler that takes lists."""
    rules = ListRules(size, linger)
    return {"longest_list": size, "list_rules": lambda row: rules if row.kind in kinds else None}


def pool(*queues, name="default", size=1, priorities=ALL, **options):
    bounds = Bounds(*size) if isinstance(size, tuple) else Bounds(size, size)
    return PoolPlan(name, {queue.name: priorities for queue in queues}, bounds, **options)


class Simulation:
    def __init__(self, queues, pools=None, limits=None, **options):
        self.limits = limits or Limits()
        """Those of every queue that is `limited`."""
        self.queues = {queue.name: queue for queue in queues}
        self.scheduler = Scheduler(pools or [pool(*queues)], self.queues, **options)
        self.now = 0.0
        self.ready = defaultdict(list)
        self.claimed = {}
        self.locked = []
        self.running = []
        self.handled = []
        self.dead = []
        self.log = []
        self.peek_seconds = 0.0
        self.carried = {}
        """What each slot has claimed with its commit, and has yet to report."""
        self._seqs, self._claims = count(1), count(2, 2)
        self._queue_of, self._joins = {}, 0
        self._next_permit_at = defaultdict(float)

    # What happens to it

    def send(
        self, queue="orders", amount=1, priority=0, tenant="", kind=None, crashes=0, notifies=True
    ):
        rows = [
            Row(
                seq,
                priority,
                0,
                crashes,
                self.now,
                self.now,
                None,
                0,
                None,
                tenant,
                kind,
                None,
                None,
                None,
                b"",
            )
            for seq, _ in zip(self._seqs, range(amount), strict=False)
        ]
        self._queue_of |= {row.seq: queue for row in rows}
        self._make_ready(queue, rows, notifies)
        return rows

    def advance(self, seconds):
        self.now += seconds
        self.scheduler.set_time(self.now, self.now)

    def tick(self, fails=lambda command: False):
        """Carry out a tick and give its commands. One that `fails` ends it, as an outage would."""
        first = len(self.log)
        self.scheduler.set_time(self.now, self.now)
        for command in self.scheduler.tick():
            if isinstance(command, (*WRITES, commands.Peek)) and fails(command):
                self.scheduler.clock.wake_in(0)
                break
            self.log.append(command)
            assert len(self.log) - first < 5000, "the tick does not end"
            self._carry_out(command)
        return self.log[first:]

    def finish(self, slot, handled=None, seconds=0.001):
        """End a slot, which has handled so many of its rows, or all."""
        self.running.remove(slot)
        done, unstarted = slot.rows[:handled], slot.rows[len(slot.rows[:handled]) :]
        self._note_handled(slot, done, seconds)
        self.scheduler.finished(slot, Outcome(unstarted, interrupted=bool(unstarted)))

    def carry_claim(self, slot):
        """Have a slot's commit take the next claim along, whose answer comes only later."""
        if claim := slot.buffer.take_next_claim():
            command = commands.Claim(slot.pool, slot.queue, *claim, Seating())
            self.carried[slot] = self._claim(command)

    def _report_claim(self, slot):
        if slot in self.carried:
            self.scheduler.claimed_with_commit(slot, self.carried.pop(slot))

    def _note_handled(self, slot, done, seconds):
        self._report_claim(slot)
        for row in done:
            del self.claimed[row.seq]
        self.handled += done
        if done and slot.batch:
            self.scheduler.committed(slot, done, Commit(len(done), seconds, 2 * seconds))
        elif done:
            self.scheduler.handled(slot, done, seconds)

    def go_on(self, slot):
        """Have a slot finish its rows, and take more from its buffer as a runner would."""
        traits = self.queues[slot.queue]
        if slot.recalled or traits.list_rules(slot.rows[0]):
            return
        if slot.batch:
            rows = slot.buffer.take_batch(slot.batch) if slot.batch.repeats > 1 else []
        else:
            accepts = lambda row: not (traits.is_transacted(row) or traits.list_rules(row))  # noqa: E731
            rows = list(filter(None, [slot.buffer.take_plain(accepts, lambda: None)]))
        if rows:
            self._note_handled(slot, slot.rows, 0.0001)
            slot.rows = rows

    def fail_list(self, slot):
        """End a slot whose list has failed. A message that was alone in it dies."""
        self.running.remove(slot)
        if len(slot.rows) > 1:
            self.scheduler.finished(slot, Outcome(slot.rows, to_halve=slot.rows))
        else:
            self.scheduler.finished(slot, Outcome(failures=[Failure(*slot.rows, True, None, "")]))
            self.dead.append(self.claimed.pop(slot.rows[0].seq))

    def roll_back(self, slot, cause, running=None, fatal=False):
        """End a slot whose batch failed. A message at fault is retried at once, or dies."""
        self.running.remove(slot)
        self._report_claim(slot)
        running = 0 if len(slot.rows) == 1 else running
        failures = []
        if self.scheduler.rolled_back(slot, Rollback(slot.rows, cause, running, fatal)):
            failures = [Failure(slot.rows[running], True, None if fatal else 0, "it failed")]
        self.scheduler.finished(slot, Outcome(failures=failures))
        for failure in failures:
            del self.claimed[failure.row.seq]
            if fatal:
                self.dead.append(failure.row)
            else:
                self._make_ready(slot.queue, [failure.row])

    def run_to_the_end(self):
        """Go on, with no news from outside, until the scheduler has no more to do or wait for."""
        for _ in range(20_000):
            acted = self.tick()
            if active := [slot for slot in self.running if not slot.paused]:
                self.finish(active[0])
            elif not acted:
                if self.scheduler.idle or self.scheduler.clock.wake_at == inf:
                    return
                self.advance(max(0.001, self.scheduler.clock.wake_at - self.now))
        raise AssertionError("the scheduler makes no progress")

    # Storage

    def _make_ready(self, queue, rows, notifies=True):
        self.ready[queue] = sorted([*self.ready[queue], *rows], key=lambda it: (it.tenant, it.seq))
        if notifies:
            self.scheduler.notified({(queue, row.priority) for row in rows})

    def _carry_out(self, command):
        scheduler = self.scheduler
        if isinstance(command, WRITES) and scheduler.write_lock.exclusive:
            assert not any(slot.batch for slot in self.running), "a write would wait for a batch"
        match command:
            case commands.Peek():
                scheduler.peeked(command, self._heads(command), self.peek_seconds)
            case commands.FindTenants():
                rows = self.ready[command.queue]
                names = sorted({row.tenant for row in rows if row.priority == command.priority})
                names.sort(key=lambda name: name < command.first)
                below = list(filter(self._places(command.queue, self._joins).free, names))
                again = self.now + 1 if below != names else inf
                scheduler.found_tenants(command, below[: command.limit], again)
            case commands.Reserve():
                scheduler.reserved(command, *self._permits(command), 1000)
            case commands.TakePermit():
                granted, next_at = self._take_permit(command.queue)
                scheduler.permitted(command, bool(granted), next_at)
            case commands.AdjustPermits():
                self._next_permit_at[command.queue] += command.extra * PERMIT_INTERVAL
                scheduler.reserved(command, 0, self._next_permit_at[command.queue], 1000)
            case commands.Claim():
                scheduler.claimed(command, self._claim(command))
            case commands.SaveCrashes():
                command.row.crashes = command.crashes
            case commands.Release():
                for row in command.rows:
                    del self.claimed[row.seq]
                    row.crashes = abs(row.crashes)
                self._make_ready(command.queue, command.rows)
            case commands.Start():
                self.running.append(command.slot)

    def _heads(self, peek):
        rows = [row for row in self.ready[peek.queue] if row.priority in peek.priorities]
        tenanted, seen, heads = {row.priority for row in rows if row.tenant}, Counter(), []
        for row in rows:
            seen[row.priority] += 1
            if seen[row.priority] <= peek.depth:
                heads.append(Head(row.priority, row.seq, row.ready_at, row.priority in tenanted))
        return heads

    def _permits(self, reserve):
        self._joins = reserve.seating.joins
        free = self._places(reserve.queue, self._joins).free()
        if not (wanted := rows_for(free, reserve.wanted, reserve.seating)):
            return 0, self.now + 1
        if not self.queues[reserve.queue].rate_limited:
            return wanted, -inf
        return self._take_permit(reserve.queue)

    def _take_permit(self, queue):
        if self._next_permit_at[queue] > self.now:
            return 0, self._next_permit_at[queue]
        self._next_permit_at[queue] = self.now + PERMIT_INTERVAL
        return 1, self.now + PERMIT_INTERVAL

    def _places(self, queue, leaving_out):
        if not self.queues[queue].limited:
            return Places(Limits())
        held = {
            (row.tenant, row.claim if shares_place(row) else -row.seq)
            for row in self.claimed.values()
            if self._queue_of[row.seq] == queue and row.claim != leaving_out
        }
        held |= {(None, place) for _, place in held}
        return Places(self.limits, Counter(owner for owner, _ in held))

    def _claim(self, claim):
        ready, rows = self.ready[claim.queue], []
        seating, places = claim.seating, self._places(claim.queue, claim.seating.joins)
        for take in claim.takes:
            line = [row for row in ready if (row.priority, row.tenant) == take[:2]]
            free = [row for row in line if row.seq > take.after and row not in self.locked]
            rows += (taken := free[: rows_for(places.free(take.tenant), take.limit, seating)])
            places.taken[take.tenant] += 0 if seating.together else len(taken)
        rows = rows[: rows_for(places.free(), claim.limit, seating)]
        token = seating.joins or next(self._claims) + seating.together
        for row in rows:
            row.claim = token
        self.claimed |= {row.seq: row for row in rows}
        self.ready[claim.queue] = [row for row in ready if row.seq not in self.claimed]
        return rows
