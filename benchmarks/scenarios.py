"""What is measured, against whom, and the ratio that Ferryq aims for."""

from dataclasses import dataclass
from typing import NamedTuple


class Target(NamedTuple):
    peer: str
    ratio: float
    or_faster: str | None = None  # another peer, which counts instead if it is the faster


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    targets: dict[str, Target]  # by database
    messages: int = 100_000
    peers_run: str | None = None  # the nearest scenario, where peers have no such feature

    def includes(self, system, database):
        can_run = database in system.databases and self.job_for(system) in system.jobs
        return can_run and database in self.targets

    def job_for(self, system):
        return self.name if self.name in system.jobs else self.peers_run


SCENARIOS = [
    Scenario(
        "ledger",
        "ledger, transacted",
        {"sqlite": Target("Huey", 15), "postgres": Target("PgQueuer", 3.5)},
    ),
    Scenario(
        "ledger_many",
        "ledger, transacted_many",
        {"sqlite": Target("Huey", 20), "postgres": Target("PgQueuer", 15)},
        peers_run="ledger",
    ),
    Scenario(
        "ledger_rabbitmq",
        "ledger, through RabbitMQ",
        {"postgres": Target("Dramatiq on RabbitMQ", 2, or_faster="Celery on RabbitMQ")},
    ),
    Scenario(
        "empty",
        "empty plain handler",
        {"sqlite": Target("Huey", 12), "postgres": Target("PgQueuer", 4)},
    ),
    Scenario(
        "send",
        "send, one commit each",
        {"sqlite": Target("Huey", 1.3), "postgres": Target("PgQueuer", 2)},
        messages=20_000,
    ),
    Scenario(
        "send_many",
        "send_many",
        {"sqlite": Target("Taskito", 3), "postgres": Target("PgQueuer", 3)},
    ),
]
