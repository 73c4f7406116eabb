"""Fresh databases and brokers, on loopback, syncing every commit to disk."""

import shutil
import tempfile
from contextlib import closing, contextmanager, nullcontext

from tests.support import postgres, rabbitmq
from tests.support.servers import LOOPBACK, Scratch, free_port, is_listening
from tests.support.waiting import wait_until


@contextmanager
def fresh_sqlite():
    with tempfile.TemporaryDirectory(prefix="ferryq-bench-") as directory:
        yield f"{directory}/bench.db"


@contextmanager
def fresh_postgres():
    """A whole new server, so that no run pays for another's vacuum or checkpoint."""
    with postgres.Postgres() as server:
        yield server.url()


@contextmanager
def fresh_redis():
    port = free_port()
    with closing(Scratch("redis", stop='kill -KILL "$(cat redis.pid)"')) as scratch:
        server = scratch.spawn(
            *("redis-server", "--bind", LOOPBACK, "--port", str(port), "--pidfile", "redis.pid"),
            *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
        )
        wait_until(lambda: is_listening(port) and (scratch.path / "redis.pid").exists())
        yield f"redis://{LOOPBACK}:{port}"
    server.wait()


@contextmanager
def fresh_rabbitmq():
    """One node with its default settings. A quorum queue syncs before it confirms."""
    with rabbitmq.RabbitMQ() as server:
        yield server.url


DATABASES = {"sqlite": fresh_sqlite, "postgres": fresh_postgres}
BROKERS = {None: nullcontext, "redis": fresh_redis, "rabbitmq": fresh_rabbitmq}


def why_unavailable(server):
    """What to install before this kind of database or broker can start, or None."""
    if server == "postgres" and not postgres.find_binaries():
        return postgres.HOW_TO_INSTALL
    if server == "redis" and not shutil.which("redis-server"):
        return "needs Redis: `apt install redis-server` or `brew install redis`"
    if server == "rabbitmq" and not rabbitmq.is_installed():
        return rabbitmq.HOW_TO_INSTALL
    return None
