"""A pool: a number of slots, and the choice of what each free one does next."""

from collections.abc import Callable, Mapping
from itertools import chain
from time import monotonic

from ferryq.policy import preemption
from ferryq.policy.batching import SLOW_BATCH, Batching
from ferryq.policy.ordering import QueueOrder, Rank
from ferryq.policy.priority import HIGHEST, band
from ferryq.policy.scaling import Scaler
from ferryq.worker.agenda import Agenda
from ferryq.worker.desk import Desk
from ferryq.worker.feed import Feed
from ferryq.worker.handlers import Form
from ferryq.worker.lending import Lending
from ferryq.worker.plain import AsyncRun, PlainRun
from ferryq.worker.plans import PoolPlan
from ferryq.worker.run import Run
from ferryq.worker.transacted import TransactedRun

ANY_URGENCY = float("-inf")
RESCALE_EVERY = 0.1
SLOW_RUN = 0.015
QUICK_HANDLER = 0.005


class Pool:
    def __init__(
        self,
        desk: Desk,
        plan: PoolPlan,
        batching: Mapping[str, Batching],
        room: Callable[[], int],
    ) -> None:
        self.plan, self._desk, self._room = plan, desk, room
        self._order = QueueOrder(
            list(plan.priorities), plan.queue_weights, plan.band_weights, strict=plan.strict
        )
        self.feeds = {
            name: Feed(desk, desk.plan.queues[name], plan, self._order, batching[name])
            for name in plan.priorities
        }
        self.agenda = Agenda(desk, self.make_way)
        self._only_batches = all(feed.only_batches for feed in self.feeds.values())
        self.runs: dict[Run, None] = {}
        self.batches: set[TransactedRun] = set()
        self.size = plan.concurrency.least
        self.is_open = True
        self.busiest = 0
        """The most slots in use at once, since that was last reported."""
        self.batch_ended: Callable[[float], None] = lambda _: None
        self._scaler = Scaler(*plan.concurrency) if len(set(plan.concurrency)) > 1 else None
        self._lending = Lending(self._order, self.feeds, self.runs)

    # Hearing of work

    def arrived(self, feed: Feed, priority: int) -> None:
        if priority in feed.allowed:
            feed.arrived(priority)
            self.agenda.touch(feed)

    def glimpsed(self, queue: str, top: int) -> None:
        """Only a survey can tell what lies below a top priority."""
        feed = self.feeds.get(queue)
        if feed and min(feed.allowed, default=top + 1) <= top:
            feed.surveyor.unsure = True
            self.agenda.touch(feed)

    def make_way(self, feed: Feed, priority: int) -> None:
        """Rule 6: tell the slots that stand in a new message's way. Any thread may call this."""
        if priority not in feed.allowed:
            return
        waits_for_share = self._order.weighted and self._has_backlog(feed, priority)
        if waits_for_share and self.plan.band_weights:
            return
        rank, crowded = (feed.place, priority), len(self.runs) >= self.size
        others = []
        if (crowded or self._order.binding) and not self.plan.queue_weights:
            others = [run.feed for run in list(self.runs)]
        for each in (feed, *others):
            each.overtake(rank)
        if crowded and not waits_for_share:
            self._lending.heard_of(rank)

    def _has_backlog(self, feed: Feed, priority: int) -> bool:
        if priority in feed.lanes.levels:
            return True
        held = [run.unstarted for run in list(self.batches) if run.feed is feed]
        return any(row.priority == priority for row in chain(feed.buffer.copy(), *held))

    # Filling slots

    def refresh(self) -> None:
        hours = self.plan.hours
        self.is_open = hours is None or hours.is_open(self._desk.database.now())
        if self.is_open:
            self.agenda.refresh({run.feed for run in self.runs})
        else:
            self.agenda.put_off()
        if self._scaler:
            self.size = self._scaler.resize(self.agenda.demand(len(self.runs)), monotonic())
            if self.agenda.tops:
                self._desk.wake_in(RESCALE_EVERY)

    def dispatch(self, most: int) -> None:
        """Start what can be started, in at most `most` more slots."""
        paused = [run for run in self.runs if isinstance(run, PlainRun) and run.paused]
        limit = len(self.runs) - len(paused) + most
        while (free := min(self.size, limit) - len(self.runs) + len(paused)) > 0:
            first = max(paused, key=lambda run: run.rank or (0, 0), default=None)
            had_its_share = first and self._order.claimed >= first.lends_until
            if had_its_share or not self._start_next(free, first.rank if first else None):
                if not first:
                    break
                paused.remove(first)
                first.resume()
        self._lending.left_waiting(self.agenda.tops if free <= 0 else {})
        if len(self.agenda.active) == 1 and not paused and self.is_open:
            self._claim_ahead(*self.agenda.active.values())

    def _start_next(self, free: int, lender: Rank | None) -> bool:
        """Whether anything was started or claimed. A lent slot takes only more urgent work."""
        if self._desk.writer_taken and self._only_batches:
            self._desk.writer_wanted |= len(self.agenda.tops) > any(
                run.feed.name in self.agenda.tops for run in self.batches
            )
            return False
        tops = self.agenda.tops.copy()
        if self.plan.band_weights:
            self._order.weigh({name: self.feeds[name].bands or {band(tops[name])} for name in tops})
        names = self._order.arrange(tops, holding=lambda name: self.feeds[name].holds_its_turn)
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
            self.agenda.touch(feed)
            if (top := self.agenda.update(feed)) is None:
                continue
            if top < tops[name] and len(names) > 1 and not self._order.by_shares:
                return True  # what was heard of is gone, so the choice must be made again
            if self._start(feed, free, urgent=urgent):
                return True
            if self._order.binding:
                return False
        return False

    def _top_up(self, feed: Feed, free: int, above: float, contenders: list[str]) -> bool:
        """Claim what the feed needs to start. Tells whether urgent work had arrived."""
        urgent = any(map(feed.overtaken, feed.buffer.copy())) if feed.urgent else False
        if urgent and len(contenders) == 1 and above == ANY_URGENCY and self._overlaps(feed):
            self._cut_in(feed)
        if urgent or feed.cut_in or above != ANY_URGENCY:
            feed.give_way()
            if feed.buffer:  # it need not wait for the others to be handed back
                feed.urgent = None
                return True
        urgent = urgent or self._overtakes_a_batch(feed)
        if urgent and feed.has_batches and not self._may_open(feed):
            return urgent  # the open batch is about to make way
        feed.urgent = None
        enough = feed.batching.limit if feed.has_batches else free
        wanted = self._order.portion(feed.name, feed.appetite(free, self.size), enough, contenders)
        if len(feed.buffer) < min(wanted, enough) and feed.lanes.levels:
            feed.fill(wanted - len(feed.buffer), above, self._room(), self._rival(feed, contenders))
        return urgent

    def _rival(self, feed: Feed, contenders: list[str]) -> float:
        """The urgency of the queue that is next in turn, where priority decides the turns."""
        if self._order.binding or feed.name == contenders[-1]:
            return ANY_URGENCY
        return self.agenda.tops.get(contenders[contenders.index(feed.name) + 1], ANY_URGENCY)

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
        if not (row := feed.next_row()) or self._desk.suspects:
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
            run = kind(feed, self._ended, self._lending.should_lend)
        self.runs[run] = None
        self.busiest = max(self.busiest, len(self.runs))
        run.start()
        self.agenda.touch(feed)
        self.agenda.update(feed)
        run.watch()

    def _claim_ahead(self, feed: Feed) -> None:
        """While quick handlers run, let the database claim what they will need next."""
        if not self.runs or not feed.lanes.levels or feed.permits:
            return
        if not feed.has_batches:
            wanted = self._ahead_of_plain(feed)
        elif not self._overlaps(feed):
            return
        elif self._overtakes_a_batch(feed):
            self._cut_in(feed)
            return
        else:
            # Behind a slow batch rows would only wait, unless claiming them is slow too.
            quick = feed.pace.quick(feed.batching.limit, max(SLOW_BATCH, 3 * feed.claim_cost))
            wanted = feed.appetite(1, self.size) - len(feed.buffer) if quick and feed.low else 0
        if wanted > 0:
            feed.urgent = None
            feed.fill(wanted, ANY_URGENCY, self._room())
            self._desk.wake_in(0)

    def _overlaps(self, feed: Feed) -> bool:
        """Whether the feed may claim and release while one of its batches runs."""
        return feed.only_batches and not (feed.permits or self._desk.database.single_writer)

    def _ahead_of_plain(self, feed: Feed) -> int:
        # SQLite works in this process, so it can only overlap with handlers that wait.
        if self._desk.database.single_writer and feed.pace.never_waits:
            feed.low_water = -1
            return 0
        wanted = feed.ahead(self.size)
        feed.low_water = wanted // 2
        low = len(feed.buffer) <= (wanted if feed.pace.never_waits else feed.low_water)
        overtaken = feed.urgent and any(map(feed.overtaken, feed.buffer.copy()))
        return wanted if low and not (overtaken or self._desk.database.rest()) else 0

    def _cut_in(self, feed: Feed) -> None:
        """Claim urgent work first, before the quick work in its way is ended or handed back."""
        if feed.cut_in or not (feed.lanes.strict and feed.pace.quick(1, within=QUICK_HANDLER)):
            return
        held = [*feed.buffer.copy(), *(row for run in self.batches for row in run.rows)]
        if any(row.order_key for row in held):
            return  # keys free their next messages all the time, each of which would run alone
        highest = max((row.priority for row in held), default=HIGHEST)
        if any(priority > highest for priority in feed.lanes.levels):
            # All that this claims is kept, so an order key's line is never left with a gap.
            feed.fill(feed.batching.limit, highest, self._room())
            feed.cut_in = [row for row in feed.buffer.copy() if row.priority > highest]

    def _ended(self, run: Run) -> None:
        if run in self.runs:
            run.watch()
            del self.runs[run]
            self.agenda.touch(run.feed)
        if isinstance(run, TransactedRun) and run in self.batches:
            self.batches.remove(run)
            self._desk.writer_taken = False
            self.batch_ended(monotonic() - run.started_at)
