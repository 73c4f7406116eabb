"""A pool: a number of slots, and the choice of what each free one does next."""

from collections.abc import Callable, Mapping
from time import monotonic

from ferryq.policy import preemption
from ferryq.policy.batching import SLOW_BATCH, Batching
from ferryq.policy.ordering import QueueOrder, Rank
from ferryq.policy.scaling import Demand, Scaler
from ferryq.policy.targets import target_for
from ferryq.worker.desk import Desk
from ferryq.worker.feed import Feed
from ferryq.worker.handlers import Form, PoolPlan
from ferryq.worker.plain import AsyncRun, PlainRun
from ferryq.worker.run import Run
from ferryq.worker.transacted import TransactedRun

ANY_URGENCY = float("-inf")
RESCALE_EVERY = 0.1
SLOW_RUN = 0.015


class Pool:
    def __init__(
        self,
        desk: Desk,
        plan: PoolPlan,
        batching: Mapping[str, Batching],
        room: Callable[[], int],
    ) -> None:
        self.plan, self._desk, self._room = plan, desk, room
        self._order = QueueOrder(list(plan.priorities), plan.queue_weights, strict=plan.strict)
        self.feeds = {
            name: Feed(desk, desk.plan.queues[name], plan, self._order.place(name), batching[name])
            for name in plan.priorities
        }
        self.active: dict[str, Feed] = {}
        """The feeds that have, or may have, work."""
        self.runs: dict[Run, None] = {}
        self.batches: set[TransactedRun] = set()
        self.size = plan.concurrency.least
        self.is_open = True
        self.batch_ended: Callable[[float], None] = lambda _: None
        self._scaler = Scaler(*plan.concurrency) if len(set(plan.concurrency)) > 1 else None
        self._waiting: tuple[Rank, float] | None = None
        """The best work that has no slot, and since when."""

    # Hearing of work

    def arrived(self, feed: Feed, priority: int) -> None:
        if priority in feed.allowed:
            feed.arrived(priority)
            self.active[feed.name] = feed

    def make_way(self, feed: Feed, priority: int) -> None:
        """Rule 6: tell the slots that stand in a new message's way. Any thread may call this."""
        if priority not in feed.allowed or not feed.lanes.may_overtake(priority):
            return
        rank, crowded = (feed.place, priority), len(self.runs) >= self.size
        others = []
        if (crowded or self._order.binding) and not self.plan.queue_weights:
            others = [run.feed for run in list(self.runs)]
        for each in (feed, *others):
            each.overtake(rank)
        if crowded and not (self._waiting and self._waiting[0] >= rank):
            self._waiting = rank, monotonic()

    # Filling slots

    def refresh(self) -> None:
        now = self._desk.database.now()
        self.is_open = self.plan.hours is None or self.plan.hours.is_open(now)
        working = {run.feed for run in self.runs}
        for feed in list(self.active.values()):
            if not self.is_open:
                feed.flush()
                continue
            for priority in feed.keep_fresh():
                self.make_way(feed, priority)
            if feed.idle and feed not in working:
                del self.active[feed.name]
        if self._scaler:
            self.size = self._scaler.resize(self._demand(now), monotonic())
            if self.active:
                self._desk.wake_in(RESCALE_EVERY)

    def _demand(self, now: float) -> Demand:
        waits = [
            (now - min(level.ready_at, default=now), target_for(feed.queue.targets, priority))
            for feed in self.active.values()
            if feed.top(now) is not None
            for priority, level in feed.lanes.levels.items()
        ]
        waits += [(0.0, None) for feed in self.active.values() if feed.buffer]
        if not waits:
            return Demand(len(self.runs), None)
        return Demand(len(self.runs), *max(waits, key=lambda w: w[0] / (w[1] or 1e9)))

    def tops(self) -> dict[str, int]:
        now = self._desk.database.now()
        feeds = self.active.values() if self.is_open else ()
        return {feed.name: top for feed in feeds if (top := feed.top(now)) is not None}

    def dispatch(self, most: int) -> None:
        """Start what can be started, in at most `most` more slots."""
        paused = [run for run in self.runs if isinstance(run, PlainRun) and run.paused]
        limit = len(self.runs) - len(paused) + most
        while (free := min(self.size, limit) - len(self.runs) + len(paused)) > 0:
            first = max(paused, key=lambda run: run.rank or (0, 0), default=None)
            if not self._start_next(free, first.rank if first else None):
                if not first:
                    break
                paused.remove(first)
                first.resume()
        self._note_waiting(saturated=free <= 0)
        if len(self.active) == 1 and not paused and self.is_open:
            self._claim_ahead(*self.active.values())

    def _start_next(self, free: int, lender: Rank | None) -> bool:
        """Whether anything was started or claimed. A lent slot takes only more urgent work."""
        tops = self.tops()
        names = self._order.arrange(tops, holding=lambda name: bool(self.feeds[name].buffer))
        for name in names:
            feed = self.feeds[name]
            if lender and preemption.should_resume(lender, (feed.place, tops[name])):
                continue
            if not self._may_open(feed) and feed.only_batches:
                if self._order.binding:
                    return False
                continue
            above = lender[1] if lender and lender[0] == feed.place else ANY_URGENCY
            if (resting := self._desk.database.rest()) and feed.backlog_at is not None:
                self._desk.wake_in(resting)
                if tops[name] <= feed.backlog_at:
                    continue
                above = max(above, feed.backlog_at)
            urgent = self._top_up(feed, free, above, names)
            if (top := feed.top(self._desk.database.now())) is None:
                continue
            if top < tops[name] and len(names) > 1 and not self.plan.queue_weights:
                return True  # what was heard of is gone, so the choice must be made again
            if self._start(feed, free, urgent=urgent):
                return True
            if self._order.binding:
                return False
        return False

    def _top_up(self, feed: Feed, free: int, above: float, contenders: list[str]) -> bool:
        """Claim what the feed needs to start. Tells whether urgent work had arrived."""
        urgent = any(map(feed.overtaken, feed.buffer.copy())) if feed.urgent else False
        if urgent or above != ANY_URGENCY:
            self._order.served(feed.name, -len(feed.buffer))
            feed.flush()
            feed.pace.interrupted()
        urgent = urgent or self._overtakes_a_batch(feed)
        if urgent and feed.has_batches and not self._may_open(feed):
            return urgent  # the open batch is about to make way
        feed.urgent = None
        wanted = self._order.portion(feed.name, feed.appetite(free, self.size), contenders)
        enough = min(wanted, feed.batching.limit if feed.has_batches else free)
        if len(feed.buffer) < enough and feed.lanes.levels:
            claimed = feed.fill(wanted - len(feed.buffer), above, self._room())
            self._order.served(feed.name, claimed)
        return urgent

    def _overtakes_a_batch(self, feed: Feed) -> bool:
        rows = (row for run in self.batches if run.feed is feed for row in run.rows)
        return feed.urgent is not None and any(map(feed.overtaken, rows))

    def _may_open(self, feed: Feed) -> bool:
        if self._desk.writer_taken:
            if not any(run.feed is feed for run in self.batches):
                self._desk.writer_wanted = True
            return False
        open_batches = sum(run.feed is feed for run in self.batches)
        return feed.batching.may_open(open_batches, monotonic())

    def _start(self, feed: Feed, free: int, *, urgent: bool) -> bool:
        if not feed.only_batches and feed.has_batches and not self._may_open(feed):
            feed.let_plain_ahead()
        if not (row := feed.next_row()) or feed.suspects:
            return False
        if feed.deliveries.handler(row).rules is None:
            return self._start_plain(feed, 1 if feed.has_batches else free)
        ages = [monotonic() - run.batch_started_at for run in self.batches if run.feed is feed]
        if not self._may_open(feed):
            return False
        if not urgent and not feed.batching.worth_opening(
            len(feed.buffer), max(ages, default=None)
        ):
            self._desk.wake_in(SLOW_BATCH)
            return False
        self.start_run(feed)
        return True

    def _start_plain(self, feed: Feed, free: int) -> bool:
        ages = [run.age for run in self.runs if run.feed is feed]
        if feed.pace.never_waits and not feed.has_batches and max(ages, default=0) < SLOW_RUN:
            free = 0 if ages else 1  # more threads would only get in each other's way
        for _ in range(min(free, len(feed.buffer))):
            self.start_run(feed)
        return free > 0

    def start_run(self, feed: Feed) -> None:
        if not (row := feed.next_row()):
            return
        handler = feed.deliveries.handler(row)
        run: Run
        if handler.rules:
            run = TransactedRun(feed, self._ended)
            self.batches.add(run)
            self._desk.writer_taken = self._desk.database.single_writer
            self._desk.writer_wanted = False
            self._desk.wake_in(handler.rules.timeout / 4)
        else:
            kind = AsyncRun if handler.form is Form.ASYNC else PlainRun
            run = kind(feed, self._ended, self._should_lend)
        self.runs[run] = None
        run.start()
        run.watch()

    def _claim_ahead(self, feed: Feed) -> None:
        """While a quick batch runs, let the server claim the next."""
        limit = feed.batching.limit
        if (
            self.batches
            and feed.only_batches
            and not (self._desk.database.single_writer or feed.permits or feed.buffer)
            and feed.lanes.levels
            and not self._overtakes_a_batch(feed)
            and feed.pace.quick(limit, within=SLOW_BATCH)
        ):
            feed.urgent = None
            feed.fill(feed.appetite(1, self.size), ANY_URGENCY, self._room())

    def _ended(self, run: Run) -> None:
        if run in self.runs:
            run.watch()
            del self.runs[run]
            self.active[run.feed.name] = run.feed
        if isinstance(run, TransactedRun) and run in self.batches:
            self.batches.remove(run)
            self._desk.writer_taken = False
            self.batch_ended(monotonic() - run.started_at)

    # Preemption

    def _note_waiting(self, *, saturated: bool) -> None:
        tops = self.tops() if saturated else {}
        best = max(((self.feeds[name].place, top) for name, top in tops.items()), default=None)
        if best is None:
            self._waiting = None
        elif not self._waiting or self._waiting[0] != best:
            self._waiting = best, monotonic()

    def _should_lend(self, run: PlainRun) -> bool:
        """Asked on the handler's own thread."""
        self._desk.hear()
        if not (waiting := self._waiting) or not (own := run.rank):
            return False
        others = (r.rank for r in list(self.runs) if isinstance(r, PlainRun) and not r.paused)
        lends = preemption.should_lend(
            own, filter(None, others), waiting[0], monotonic() - waiting[1]
        )
        if lends:
            self._waiting = None
        return lends
