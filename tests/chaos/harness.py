"""Runs the ledger in rounds. Each releases some transfers, and kills a process that is at work.

The seed fixes the transfers, the order of the faults and their delays. The operating system's
scheduler still decides the exact instruction at which each one lands.
"""

import logging
import math
import random
import time
from contextlib import closing, suppress

import ferryq
from tests.chaos import ledger
from tests.chaos.audit import audit
from tests.chaos.health import Memory, Progress, Stalled
from tests.chaos.ledger import GROUP, Settings, Status
from tests.chaos.mixture import application, evidence, plan, sending, workflows
from tests.chaos.result import Result
from tests.support.processes import Process, context

SENDERS_SHARE = 0.3
KILLED_STARTING = 0.1
# A kill follows a sign of work by up to about one send, or one batch with its commit.
LONGEST_DELAY = {"sender": 0.003, "worker": 0.03}
LEASES_FROZEN = 2.5
PAUSE_SECONDS = 0.3
MOST_UNFINISHED_JOBS = 300
CALM_PORTION = 4
"""How many groups are released between two samples of memory."""


def run(settings: Settings, outages=()) -> Result:
    """`outages` are functions, such as a server's restart, each called once during the run.

    Raises `Stalled` if the work stands still.
    """
    ledger.create_tables(settings)
    if settings.mixed:
        application.create_tables(settings)
    with closing(Harness(settings)) as harness:
        return harness.run(outages)


def work(settings, activity):
    """A worker process. `activity` counts the calls of its handlers."""
    log = logging.getLogger("ferryq")
    log.setLevel(logging.ERROR)
    log.addFilter(lambda record: not hasattr(record, "queue"))  # The audit counts dead letters.
    app = ledger.worker_app(settings, activity)
    if settings.mixed:
        application.add_handlers(app, settings, activity)
    if settings.extend_app:
        settings.extend_app(app)

    calls_before = activity.value
    while True:
        try:
            app.worker(concurrency=2).run()
            return
        except ferryq.Unavailable:
            # A worker may refuse to start during an outage. Once at work it must ride one out.
            if activity.value > calls_before:
                raise
            time.sleep(0.1)


class Post:
    """A job that one process after another holds."""

    def __init__(self, function, settings, *arguments):
        self.activity = context.RawValue("q")
        self._start = lambda: Process(function, settings, self.activity, *arguments)
        self.process = self._start()
        self.frozen_since = None

    def replace(self):
        self.process.kill()
        self.process, self.frozen_since = self._start(), None


class Harness:
    def __init__(self, settings):
        self._settings, self._random = settings, random.Random(settings.seed)
        self._app, *self._ledger_queues = ledger.open_queues(settings)
        self._job_queues = application.declare_queues(self._app, settings) if settings.mixed else {}
        self._queues = [*self._ledger_queues, *self._job_queues.values()]
        self._progress, self._memory = Progress(settings.stall_timeout), Memory()
        self._kills = {"worker": 0, "sender": 0, "starting": 0}
        self._freezes, self._thawed_at, self._pauses = 0, -math.inf, []
        self._places_filled = {}

        # Work is released in groups, each of the ledger's transfers and of the mixture's jobs.
        rounds = max(settings.kills, 10)
        self._portion = math.ceil(settings.messages / rounds / GROUP)
        self._most_groups = 4 * (rounds + settings.pauses) * self._portion
        self._most_groups += settings.calm_messages // GROUP
        self._released = context.RawValue("q")
        self._transfers = context.RawArray("B", self._most_groups * GROUP)
        self._jobs = context.RawArray("B", self._most_groups * plan.GROUP)
        self._senders = [(ledger.send, self._transfers, GROUP)]
        if settings.mixed:
            self._senders.append((sending.send, self._jobs, plan.GROUP))
            workflows.start_schedule(self._app)
        self._posts = {
            "worker": [Post(work, settings) for _ in range(settings.workers)],
            "sender": [
                Post(send, settings, sender_number, statuses, self._released)
                for send, statuses, _ in self._senders
                for sender_number in range(settings.senders)
            ],
        }

    def close(self):
        for post in (*self._posts["worker"], *self._posts["sender"]):
            post.process.kill()
        self._app.close()

    def run(self, outages):
        started = time.monotonic()
        faults = [self._kill] * self._settings.kills + [self._freeze] * self._settings.freezes
        faults += [self._pause] * self._settings.pauses
        faults += [lambda outage=outage: self._during_work(outage) for outage in outages]
        self._random.shuffle(faults)
        for fault in faults:
            while not fault():
                self._catch_up()
            self._catch_up()
        while bytes(self._transfers).count(Status.ACCEPTED) < self._settings.messages:
            self._release(self._portion)
            self._catch_up()
        self._run_calmly()
        self._finish()
        letters = [queue.dead_letters() for queue in self._ledger_queues]
        return Result(
            audit=audit(self._settings, bytes(self._transfers), *letters),
            mixture=self._gather_evidence() if self._settings.mixed else None,
            growth=self._memory.growth(),
            most_growth=self._settings.most_growth,
            kills=self._kills,
            freezes=self._freezes,
            seconds=time.monotonic() - started,
        )

    def _run_calmly(self):
        """A kill would cure a leak or a stuck worker, so here the processes are left to live."""
        for _ in range(self._settings.calm_messages // GROUP // CALM_PORTION):
            self._release(CALM_PORTION)
            self._catch_up()
            for role, posts in self._posts.items():
                for place, post in enumerate(posts, 1):
                    self._memory.sample(f"{role} {place}", post.process.pid)

    def _gather_evidence(self):
        statuses = bytes(self._jobs)[: self._released.value * plan.GROUP]
        return evidence.gather(
            self._settings, self._app, statuses, self._job_queues, self._pauses, self._places_filled
        )

    # Faults. Each tells whether it found a process at work.

    def _kill(self):
        role = "sender" if self._random.random() < SENDERS_SHARE else "worker"
        again = self._random.random() < KILLED_STARTING
        if post := self._caught_working(role):
            post.replace()
            self._kills[role] += 1
            if again:
                time.sleep(self._random.uniform(0, 0.05))
                post.replace()
                self._kills["starting"] += 1
        return bool(post)

    def _freeze(self):
        if post := self._caught_working("worker"):
            post.process.freeze()
        return bool(post)

    def _pause(self):
        # A frozen worker may hold SQLite's write lock, and only this thread resumes it.
        self._wait_until(self._none_frozen, "the frozen workers to be resumed")
        queue = self._random.choice([*self._job_queues.values()])
        queue.pause()
        began_at = time.time()
        self._release(self._portion)
        self._wait_until(self._all_sent, "the senders to catch up")
        time.sleep(PAUSE_SECONDS)
        self._pauses.append(evidence.Pause(queue.name, began_at, time.time()))
        queue.resume()
        return True

    def _during_work(self, outage):
        if post := self._caught_working("worker"):
            outage()
        return bool(post)

    def _caught_working(self, role):
        """Release work, and give a process that began a send or a handler a moment ago."""
        posts = self._posts[role]
        before = [post.activity.value for post in posts]
        delay = self._random.uniform(0, LONGEST_DELAY[role])
        self._release(self._portion)
        deadline = time.monotonic() + 2 + LEASES_FROZEN * self._settings.lease
        while time.monotonic() < deadline:
            for post, count in zip(posts, before, strict=True):
                if post.activity.value > count:
                    time.sleep(delay)
                    return None if post.process.frozen else post
            self._tend()
            time.sleep(0.001)
        return None

    # Keeping the work flowing

    def _release(self, groups):
        released = self._released.value + groups
        assert released <= self._most_groups, "too few processes were ever seen at work"
        self._released.value = released

    def _catch_up(self):
        """Faults must be spread over all the messages, so no backlog may build up."""
        self._wait_until(self._all_sent, "the senders to catch up")
        self._wait_until(self._backlogs_are_small, "the workers to catch up")

    def _backlogs_are_small(self):
        counts = self._count_messages()
        most_ready = max(counts[queue.name].ready for queue in self._ledger_queues)
        jobs = sum(_unfinished(counts[name]) for name in self._job_queues)
        return most_ready <= self._portion * GROUP and jobs <= MOST_UNFINISHED_JOBS

    def _is_empty(self):
        return not any(map(_unfinished, self._count_messages().values()))

    def _count_messages(self):
        counts = {queue.name: queue.stats() for queue in self._queues}
        for name, stats in counts.items():
            self._progress.observe(name, _unfinished(stats))
        return counts

    def _all_sent(self):
        """Whether each sender has come to the last message of its last group."""
        last_groups = range(self._released.value)[-self._settings.senders :]
        return all(
            statuses[(group + 1) * size - 1] != Status.UNSENT
            for _, statuses, size in self._senders
            for group in last_groups
        )

    def _none_frozen(self):
        return not any(post.process.frozen or post.frozen_since for post in self._posts["worker"])

    def _finish(self):
        def is_quiet():
            # A thawed worker is given time to do whatever harm it can.
            harmless_at = self._thawed_at + self._settings.lease
            return self._is_empty() and self._none_frozen() and time.monotonic() > harmless_at

        self._wait_until(is_quiet, "the queues to empty")
        for post in self._posts["sender"]:
            post.process.kill()
        self._posts["sender"] = []
        self._wait_until(is_quiet, "the last sends to be handled")
        if self._settings.mixed:
            self._finish_workflows()
        for post in self._posts["worker"]:
            post.process.stop()

    def _finish_workflows(self):
        queues = workflows.side_queues(self._app, self._job_queues)
        self._wait_until(
            lambda: not any(_unfinished(queue.stats()) for queue in queues),
            "the groups' followers and the reports of dead letters",
        )
        for tenant in filter(None, plan.TENANTS):
            self._places_filled[tenant] = workflows.can_fill_places(
                self._job_queues["capped"], tenant, application.PLACES, application.TENANT_PLACES
            )

    def _wait_until(self, condition, what):
        # This is the longer limit, so that a queue that stands still is reported by its name.
        timeout = 2 * self._settings.stall_timeout
        deadline = time.monotonic() + timeout
        while True:
            self._tend()
            with suppress(ferryq.Unavailable):
                if condition():
                    return
            if time.monotonic() > deadline:
                raise Stalled(f"waited {timeout} s for {what}")
            time.sleep(0.02)

    def _tend(self):
        now = time.monotonic()
        for role, posts in self._posts.items():
            for code in (post.process.exit_code for post in posts):
                assert code is None, f"a {role} ended by itself, with exit code {code}"
        for post in self._posts["worker"]:
            if post.frozen_since is None:
                post.frozen_since = now if post.process.frozen else None
            elif now > post.frozen_since + LEASES_FROZEN * self._settings.lease:
                post.process.resume()
                post.frozen_since, self._thawed_at = None, now
                self._freezes += 1


def _unfinished(stats):
    return stats.ready + stats.delayed + stats.running
