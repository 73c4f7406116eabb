"""Runs the ledger in rounds. Each releases some transfers, and kills a process that is at work.

The seed fixes the transfers, the order of the faults and their delays. The operating system's
scheduler still decides the exact instruction at which each one lands.
"""

import math
import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass

import ferryq
from tests.chaos import ledger
from tests.chaos.audit import Audit, audit
from tests.chaos.ledger import GROUP, Settings, Status
from tests.support.processes import Process, context

SENDERS_SHARE = 0.3
KILLED_STARTING = 0.1
# A kill follows a sign of work by up to about one send, or one batch with its commit.
LONGEST_DELAY = {"sender": 0.003, "worker": 0.03}
LEASES_FROZEN = 2.5
PATIENCE = 90.0


@dataclass(frozen=True)
class Result:
    audit: Audit
    kills: dict[str, int]
    """Of senders and of workers in mid-work, and of processes that were starting."""
    freezes: int
    seconds: float

    def __str__(self):
        audit, kills = self.audit, self.kills
        findings = [f"{fault}: {len(at):,}, as {at[:5]}" for fault, at in audit.findings.items()]
        return "\n".join(
            [
                f"{audit.accepted:,} transfers accepted and {audit.in_doubt:,} left in doubt; "
                f"{audit.applied:,} applied, {audit.dead:,} dead letters",
                f"{kills['worker']:,} workers and {kills['sender']:,} senders killed in mid-work, "
                f"{kills['starting']:,} more as they started; {self.freezes} frozen",
                *(findings or [f"none lost, none doubled, in {self.seconds:.0f} s"]),
            ]
        )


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


def run(settings: Settings, outages=()) -> Result:
    """`outages` are functions, such as a server's restart, each called once during the run."""
    ledger.create_tables(settings)
    with closing(Harness(settings)) as harness:
        return harness.run(outages)


class Harness:
    def __init__(self, settings):
        self._settings, self._random = settings, random.Random(settings.seed)
        self._app, *self._queues = ledger.open_queues(settings)
        self._portion = GROUP * math.ceil(settings.messages / max(settings.kills, 10) / GROUP)
        self._statuses = context.RawArray("B", 4 * max(settings.kills, 10) * self._portion)
        self._released = context.RawValue("q")
        self._kills = {"worker": 0, "sender": 0, "starting": 0}
        self._freezes, self._thawed_at = 0, -math.inf
        self._posts = {
            "worker": [Post(ledger.work, settings) for _ in range(settings.workers)],
            "sender": [
                Post(ledger.send, settings, lane, self._statuses, self._released)
                for lane in range(settings.senders)
            ],
        }

    def close(self):
        for post in self._all_posts():
            post.process.kill()
        self._app.close()

    def run(self, outages):
        started = time.monotonic()
        faults = [self._kill] * self._settings.kills + [self._freeze] * self._settings.freezes
        faults += [lambda outage=outage: self._during_work(outage) for outage in outages]
        self._random.shuffle(faults)
        for fault in faults:
            while not fault():
                self._catch_up()
            self._catch_up()
        while bytes(self._statuses).count(Status.ACCEPTED) < self._settings.messages:
            self._release()
            self._catch_up()
        self._finish()
        letters = [queue.dead_letters() for queue in self._queues]
        checked = audit(self._settings, bytes(self._statuses), *letters)
        return Result(checked, self._kills, self._freezes, time.monotonic() - started)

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

    def _during_work(self, outage):
        if post := self._caught_working("worker"):
            outage()
        return bool(post)

    def _caught_working(self, role):
        """Release work, and give a process that began a send or a handler a moment ago."""
        posts = self._posts[role]
        before = [post.activity.value for post in posts]
        delay = self._random.uniform(0, LONGEST_DELAY[role])
        self._release()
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

    def _release(self):
        released = self._released.value + self._portion
        assert released <= len(self._statuses), "too few processes were ever seen at work"
        self._released.value = released

    def _catch_up(self):
        """Faults must be spread over all the messages, so no backlog may build up."""
        self._wait_until(self._all_sent, "the senders to catch up")
        self._wait_until(
            lambda: all(queue.stats().ready <= self._portion for queue in self._queues),
            "the workers to catch up",
        )

    def _all_sent(self):
        end = self._released.value
        lasts = range(end - 1, -1, -GROUP)[: self._settings.senders]
        return all(self._statuses[last] != Status.UNSENT for last in lasts)

    def _finish(self):
        def is_quiet():
            # A thawed worker is given time to do whatever harm it can.
            if any(post.frozen_since for post in self._all_posts()):
                return False
            if time.monotonic() < self._thawed_at + self._settings.lease:
                return False
            counts = (queue.stats() for queue in self._queues)
            return not any(each.ready + each.delayed + each.running for each in counts)

        self._wait_until(is_quiet, "the queues to empty")
        for post in self._posts["sender"]:
            post.process.kill()
        self._posts["sender"] = []
        self._wait_until(is_quiet, "the last sends to be handled")
        for post in self._posts["worker"]:
            post.process.stop()

    def _wait_until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while True:
            self._tend()
            with suppress(ferryq.Unavailable):
                if condition():
                    return
            assert time.monotonic() < deadline, f"waited {PATIENCE:.0f} s for {what}"
            time.sleep(0.02)

    def _tend(self):
        now = time.monotonic()
        for post in self._all_posts():
            code = post.process.exit_code
            assert code is None, f"a process ended by itself, with exit code {code}"
        for post in self._posts["worker"]:
            if post.frozen_since is None:
                post.frozen_since = now if post.process.frozen else None
            elif now > post.frozen_since + LEASES_FROZEN * self._settings.lease:
                post.process.resume()
                post.frozen_since, self._thawed_at = None, now
                self._freezes += 1

    def _all_posts(self):
        return [post for posts in self._posts.values() for post in posts]
