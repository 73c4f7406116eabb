"""One module for each system, with the settings it was tuned to and why."""

import importlib
import importlib.metadata
import math

from benchmarks.workload import NORMAL, priority_of

NAMES = ["ferryq", "huey", "taskito", "pgqueuer", "awa", "procrastinate", "celery", "dramatiq"]
NAMES += ["ferryq_rabbitmq", "celery_rabbitmq", "dramatiq_rabbitmq"]


def load(name):
    return importlib.import_module(f"{__name__}.{name}").Benchmark


class System:
    """What the harness asks of a queue. Each process makes its own instance."""

    name: str
    package: str
    databases: tuple[str, ...]  # where its queue, or else only its ledger, can live
    broker: str | None = None
    jobs: tuple[str, ...]  # the scenarios it can run
    guarantee = "at least once"
    send_guarantee = "synced to disk"
    most_messages = math.inf  # a shorter backlog for slow systems keeps the whole run short

    def __init__(self, database, broker):
        self.database = database

    @classmethod
    def version(cls):
        return importlib.metadata.version(cls.package)

    @classmethod
    def guarantee_for(cls, job):
        return cls.send_guarantee if job.startswith("send") else cls.guarantee

    @classmethod
    def processes(cls, job):
        """How many worker processes drain the backlog."""
        return 1

    def install(self):
        """Create the system's tables, and connect."""

    def send_one(self, body, priority):
        """Return once the message is durable."""
        raise NotImplementedError

    def send(self, orders):
        for order in orders:
            self.send_one(order, priority_of(order))

    def send_many(self, bodies, priority=NORMAL):
        """Send them all in the quickest way there is."""
        raise NotImplementedError

    def fill(self, orders):
        """Build the same backlog as `send` does, by any means: this is not timed."""
        self.send(orders)

    def drain(self, job):
        """Run the handler that `job` names, and return when no message is left."""
        raise NotImplementedError

    def serve_on_one_slot(self, handle):
        """Call `handle(body)` for one message at a time, in batches of 100, until it is true."""
        raise NotImplementedError

    def unhandled(self):
        """How many messages are waiting, running or failed."""
        raise NotImplementedError

    def close(self):
        pass
