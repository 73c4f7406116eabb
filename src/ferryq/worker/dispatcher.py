"""A worker's one loop: hear, settle, do the chores, fill the free slots, sleep."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from ferryq import limits
from ferryq.errors import CommitUnknown, ConfigError, StorageError, Unavailable
from ferryq.policy.batching import Batching, Rules
from ferryq.policy.shares import Shares
from ferryq.storage.declarations import Declarations
from ferryq.storage.link import Busy
from ferryq.storage.rings import Ring
from ferryq.storage.source import Interest, Outdated
from ferryq.storage.store import Store
from ferryq.worker.chores import Chores
from ferryq.worker.desk import PAUSE_AFTER_OUTAGE, Desk
from ferryq.worker.failures import diagnosis
from ferryq.worker.feed import Feed
from ferryq.worker.meter import Report
from ferryq.worker.plain import PlainRun
from ferryq.worker.plans import DEFAULT_LEASE, QueuePlan, WorkerPlan
from ferryq.worker.pool import Pool
from ferryq.worker.run import Run
from ferryq.worker.slots import Slots

DRAINS_PATIENCE = 60.0
LAST_WORDS = 3.0

log = logging.getLogger("ferryq")


class Dispatcher:
    def __init__(self, plan: WorkerPlan, store: Store, slots: Slots) -> None:
        lease = min((queue.lease for queue in plan.queues.values()), default=DEFAULT_LEASE)
        self._plan = plan
        self._desk = desk = Desk(plan, store.source(lease), slots)
        batching = {name: _batching(queue) for name, queue in plan.queues.items()}
        self.pools = [Pool(desk, pool, batching, self._room) for pool in plan.pools]
        self._feeds: defaultdict[str, list[tuple[Pool, Feed]]] = defaultdict(list)
        # Rule 4: a database's only writer is shared in proportion to the pools' concurrency.
        self._writer = Shares({pool: pool.plan.concurrency.most for pool in self.pools})
        for pool in self.pools:
            pool.batch_ended = partial(self._writer.spend, pool)
            for feed in pool.feeds.values():
                self._feeds[feed.name].append((pool, feed))
        desk.source.interests = {name: _interest(feeds) for name, feeds in self._feeds.items()}
        self._chores = Chores(desk, store, self.pools, self._follow)
        self._deadlines = [float("inf")]
        """Appended to, so that one `stop` cannot undo another that interrupts it."""
        self._outage_since: float | None = None
        self._worked = True
        self._isolating = False
        desk.on_ring = self._make_way

    @property
    def report(self) -> Report:
        return self._desk.meter.report

    def open(self) -> None:
        """Connect and start listening, so that a wrong setting fails here."""
        try:
            self._desk.bell = self._desk.source.listen()
            self._chores.start()
            with suppress(Busy, Unavailable, CommitUnknown):  # the loop tries again
                self._chores.check_in()
        except BaseException:
            self._close()
            raise

    def run(self) -> None:
        self._desk.dispatcher = threading.get_ident()
        try:
            self._loop()
        except BaseException:
            self.stop(0 if self._desk.stopping else self._plan.grace)
            self._loop()
            raise
        finally:
            self._close()

    def stop(self, grace: float) -> None:
        """Stop claiming, and give running handlers `grace` seconds. Safe in a signal handler."""
        self._deadlines.append(monotonic() + grace)
        self._desk.stopping = True
        self._desk.wake()

    def _loop(self) -> None:
        while monotonic() < min(self._deadlines) + LAST_WORDS:
            try:
                if self._step():
                    return
            except Busy:
                self._desk.wake_in(0.001)
            except Outdated:
                self._chores.declarations_changed()
                self._desk.wake_in(0)
            except StorageError as error:
                self._endure(error)
            else:
                if self._outage_since is not None:
                    log.warning("the database is available again")
                    self._outage_since = None
            self._desk.wait(longest=1.5)
        log.warning("stopped without settling; the messages return when the lease lapses")

    def _step(self) -> bool:
        """Tells whether the worker has finished."""
        desk = self._desk
        while desk.errands:
            desk.errands.popleft()()
        for run in list(self._runs()):
            run.watch()
        self._listen()
        self._chores.check_in()
        if desk.stopping:
            return self._wind_down()
        desk.settle()
        self._listen()
        self._chores.attend()
        self._listen()
        self._chores.check_in()
        self._dispatch()
        if desk.outcomes and not desk.writer_taken:
            desk.wake_in(0)
        if self._plan.drains and self._drained():
            self.stop(0)
        return False

    def _endure(self, error: StorageError) -> None:
        if self._outage_since is None:
            self._outage_since = monotonic()
            log.warning("waiting for the database: %s", diagnosis(error))
        passing = isinstance(error, Unavailable | CommitUnknown)
        patient = passing and monotonic() - self._outage_since < DRAINS_PATIENCE
        if self._plan.drains and not patient and not self._desk.stopping:
            raise error
        self._chores.reconnected()
        self._chores.pulse_now()
        sleep(PAUSE_AFTER_OUTAGE)
        self._desk.wake_in(0)

    # Hearing

    def _make_way(self, ring: Ring) -> None:
        if ring.about != "ready":
            return
        for pool, feed in self._feeds.get(ring.name, ()):
            pool.make_way(feed, ring.priority)
            shared = self._desk.writer_taken or self._plan.most_slots is not None
            if shared and ring.priority in feed.allowed:
                for run in list(self._runs()):
                    unranked = run.feed.place == feed.place and not pool.plan.queue_weights
                    if run.feed is not feed and (unranked or run not in pool.runs):
                        run.feed.overtake((run.feed.place, ring.priority))

    def _listen(self) -> None:
        self._desk.hear()
        while self._desk.rings:
            ring = self._desk.rings.popleft()
            if ring.about == "declarations":
                self._chores.declarations_changed()
            elif ring.about == "waiting":
                self._chores.waiting_in(ring.name)
            elif ring.about != "reply":
                # Again, as a claim made since a slot heard it knew nothing of it.
                self._make_way(ring)
                for pool, feed in self._feeds.get(ring.name, ()):
                    pool.arrived(feed, ring.priority)

    def _follow(self, declarations: Declarations) -> None:
        for pool in self.pools:
            for feed in pool.feeds.values():
                if declarations[feed.name].is_topic:
                    raise ConfigError(
                        f"{feed.name!r} is a topic in this database, so its handler would get "
                        "nothing; put that on a subscription, or remove the topic with "
                        "`ferryq subscriptions remove TOPIC`"
                    )
                if feed.pause(declarations[feed.name].paused):
                    pool.agenda.touch(feed)

    # Dispatching

    def _runs(self) -> Iterator[Run]:
        for pool in self.pools:
            yield from list(pool.runs)

    def _active_feeds(self) -> Iterator[Feed]:
        for pool in self.pools:
            yield from pool.agenda.active.values()

    def _room(self) -> int:
        """How many bytes of bodies the next claim may take. It always gets one message."""
        held = sum(run.held_bytes for run in self._runs())
        held += sum(len(feed.buffer) * feed.mean_size for feed in self._active_feeds())
        # Drivers and decoders hold copies for a moment, so one claim gets a part of the whole.
        return max(1, min(limits.CLAIMED_BYTES // 4, limits.CLAIMED_BYTES - held))

    def _dispatch(self) -> None:
        if self._isolate_suspects():
            return
        for pool in self.pools:
            pool.refresh()
        for pool in self._in_turn():
            most = pool.size
            if self._plan.most_slots is not None:
                lent = sum(isinstance(run, PlainRun) and bool(run.paused) for run in pool.runs)
                most = self._plan.most_slots - sum(len(each.runs) for each in self.pools) + lent
            pool.dispatch(most)
            self._worked |= bool(pool.runs)
        if self._desk.suspects:
            self._desk.wake_in(0)

    def _in_turn(self) -> list[Pool]:
        if len(self.pools) == 1:
            return self.pools
        tops = {pool: max(pool.agenda.tops.values(), default=None) for pool in self.pools}
        if self._plan.most_slots == 1:
            return sorted(self.pools, key=lambda pool: -(tops[pool] or 0))
        self._writer.contend([pool for pool, top in tops.items() if top is not None])
        if self._plan.most_slots:  # the pools compete for slots too, which urgency decides
            return sorted(
                self.pools, key=lambda pool: (-(tops[pool] or 0), self._writer.used(pool))
            )
        return sorted(self.pools, key=lambda pool: (self._writer.used(pool), -(tops[pool] or 0)))

    def _isolate_suspects(self) -> bool:
        """Run each repeat suspect with nothing else in flight. Tells whether that is going on."""
        suspects, running = self._desk.suspects, list(self._runs())
        self._isolating = bool(suspects or (self._isolating and running))
        if not self._isolating:
            return False
        for feed in self._active_feeds():
            feed.flush()
        self._resume(running)
        self._desk.settle()
        if suspects and not running and not self._desk.settling:
            feed, row = suspects[0]
            self._desk.source.mark_alone(feed.name, row)
            suspects.popleft()
            feed.urgent, self._worked = None, True
            feed.buffer.append(row)
            next(pool for pool, each in self._feeds[feed.name] if each is feed).start_run(feed)
        return True

    @staticmethod
    def _resume(runs: list[Run]) -> None:
        for run in runs:
            if isinstance(run, PlainRun) and run.paused:
                run.resume()

    # Ending

    def _drained(self) -> bool:
        """Nothing is ready once a fresh look at every queue has brought no work."""
        desk = self._desk
        if desk.suspects or any(
            pool.runs or (pool.agenda.active and pool.is_open) for pool in self.pools
        ):
            if not any(pool.runs for pool in self.pools):
                desk.wake_in(0.001)
            return False
        if desk.outcomes or desk.rings or desk.errands or desk.settling or self._chores.pending:
            desk.wake_in(0.001)
            return False
        if self._worked:
            self._worked = False
            self._chores.pulse_now()
            desk.wake_in(0)
            return False
        desk.wake_in(0.02)
        return desk.source.exhausted()

    def _wind_down(self) -> bool:
        desk, running = self._desk, list(self._runs())
        for feed in self._active_feeds():
            feed.flush()
        self._resume(running)
        if (left := min(self._deadlines) - monotonic()) > 0:
            desk.wake_in(left)
        else:
            desk.wake_in(0.02)
            for run in running:
                if not run.abandoned:
                    run.abandon()
        desk.settle()
        if running or desk.errands or desk.settling:
            return False
        self._chores.store_history()
        desk.source.leave()
        return True

    def _close(self) -> None:
        self._chores.stop()
        self._desk.close()


def _interest(feeds: list[tuple[Pool, Feed]]) -> Interest:
    def at_once(feed: Feed, slots: int) -> int:
        rules = feed.batching.rules
        batch = 1000 if rules.batch == "auto" else rules.batch
        return max(slots, feed.has_batches * batch * (slots if rules.concurrent else 1))

    def priorities() -> frozenset[int]:
        return frozenset[int]().union(*(feed.allowed for pool, feed in feeds if pool.is_open))

    return Interest(
        feeds[0][1].queue.kinds,
        sum(at_once(feed, pool.plan.concurrency.most) for pool, feed in feeds),
        priorities,
    )


def _batching(queue: QueuePlan) -> Batching:
    rules = Rules.strictest(handler.rules for handler in queue.handlers.values() if handler.rules)
    return Batching(rules, min(queue.targets.values(), default=None))
