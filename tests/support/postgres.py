"""A throwaway PostgreSQL server, run from the machine's own binaries."""

import functools
import itertools
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.databases import execute
from tests.support.servers import LOOPBACK, Scratch, free_port
from tests.support.waiting import wait_until

HOW_TO_INSTALL = "needs PostgreSQL's server: `apt install postgresql` or `brew install postgresql`"


@functools.cache
def find_binaries():
    """The directory that holds `initdb` and `pg_ctl`, or None."""
    candidates = []
    if initdb := shutil.which("initdb"):
        candidates.append(Path(initdb).resolve().parent)
    if shutil.which("pg_config"):
        candidates.append(Path(subprocess.getoutput("pg_config --bindir")))
    candidates += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((path for path in candidates if (path / "initdb").exists()), None)


class Postgres:
    """A server on a free loopback port, with PostgreSQL's default, full durability.

    Use it in a `with` block, which starts it and removes it. Keywords are server settings.
    """

    def __init__(self, **settings):
        self.port = free_port()
        self._settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            **settings,
        }
        self._names = (f"scratch_{number}" for number in itertools.count(1))
        pg_ctl = shlex.quote(str(find_binaries() / "pg_ctl"))
        self._scratch = Scratch("postgres", stop=f"{pg_ctl} stop -D data -m immediate")
        self.data = self._scratch.path / "data"
        self.log = self._scratch.path / "server.log"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.close()

    def start(self):
        """Return once the server accepts connections. It keeps its port and data across stops."""
        if not self.data.exists():
            self._initialize()
        self._run("pg_ctl", "start", "--log", self.log)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "--mode", mode)

    def restart(self, mode="immediate"):
        """By default as after a crash: no shutdown checkpoint, and recovery from the WAL."""
        self.stop(mode)
        self.start()

    def close(self):
        self._scratch.close()

    def url(self, database="postgres"):
        return f"postgresql://postgres@{LOOPBACK}:{self.port}/{database}"

    def execute(self, text, params=()):
        """Run a statement as the superuser, in the maintenance database."""
        return execute(self.url(), text, params)

    def create_database(self):
        """The URL of a new, empty database."""
        name = next(self._names)
        self.execute(f"create database {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"drop database {database_name(url)} with (force)")

    def standby(self):
        """A synchronous standby, to use in a `with` block. Commits here then wait for it."""
        return Standby(self)

    def _initialize(self):
        self._create_data()
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())

    def _create_data(self):
        # --no-sync spares only initdb's own flush; the server syncs every commit.
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")

    def _run(self, program, *arguments):
        self._scratch.run(find_binaries() / program, *arguments, "--pgdata", self.data)


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def __enter__(self):
        self.start()
        self._primary.execute("alter system set synchronous_standby_names = '*'")
        self._primary.execute("select pg_reload_conf()")
        in_step = "select 1 from pg_stat_replication where sync_state = 'sync'"
        wait_until(lambda: self._primary.execute(in_step))
        return self

    def promote(self):
        """Return once this server accepts writes."""
        self._run("pg_ctl", "promote")

    def failover_url(self, url):
        """The primary's database at `url`, on whichever of the two servers accepts writes."""
        hosts = f"{LOOPBACK}:{self._primary.port},{LOOPBACK}:{self.port}"
        return f"postgresql://postgres@{hosts}/{database_name(url)}?target_session_attrs=read-write"

    def _create_data(self):
        source = self._primary.url()
        self._run("pg_basebackup", "-d", source, "--write-recovery-conf", "--checkpoint=fast", "-N")


def database_name(url):
    return urlsplit(url).path.lstrip("/")
