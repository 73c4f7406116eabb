"""The long run: `python -m tests.chaos --help`."""

import argparse
import sys
import tempfile
from contextlib import contextmanager

from tests.chaos import harness
from tests.chaos.ledger import Settings
from tests.support import rabbitmq
from tests.support.postgres import Postgres


@contextmanager
def sqlite():
    with tempfile.TemporaryDirectory(prefix="ferryq-chaos-") as directory:
        yield f"{directory}/ledger.db"


@contextmanager
def postgres():
    with Postgres() as server:
        yield server.create_database()


DATABASES = {"sqlite": sqlite, "postgres": postgres}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description="Run a ledger while killing its senders and workers, then audit it.",
    )
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, help="by default one for every 1,000 messages")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--database", choices=DATABASES, help="by default both, and then a RabbitMQ cluster"
    )
    options = parser.parse_args()
    kills = options.messages // 1000 if options.kills is None else options.kills

    passed = True
    for name in [options.database] if options.database else DATABASES:
        print(f"{name}, seed {options.seed}:", flush=True)
        with DATABASES[name]() as database:
            size = {"messages": options.messages, "kills": kills, "freezes": kills // 250}
            result = harness.run(Settings(database, seed=options.seed, lease=5, **size))
        print(result, end="\n\n", flush=True)
        passed &= not result.audit.findings
    if not options.database and rabbitmq.is_installed():
        from tests.chaos import cluster

        passed &= cluster.main(seed=options.seed)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
