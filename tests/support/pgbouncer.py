"""A throwaway PgBouncer, in transaction mode, in front of a throwaway PostgreSQL."""

import os
import shutil

from tests.support.postgres import database_name
from tests.support.servers import LOOPBACK, Scratch, free_port, is_listening
from tests.support.waiting import wait_until

HOW_TO_INSTALL = "needs PgBouncer: `apt install pgbouncer` or `brew install pgbouncer`"

CONFIG = """\
[databases]
* = host={host} port={server_port} user=postgres

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
; Rotate server connections, so that anything that relies on session state shows at once.
server_round_robin = 1
pidfile = pgbouncer.pid
logfile = pgbouncer.log
"""


def find_binary():
    return shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


class PgBouncer:
    """Use it in a `with` block, which starts it and removes it."""

    def __init__(self, postgres):
        self.port = free_port()
        self._config = CONFIG.format(host=LOOPBACK, port=self.port, server_port=postgres.port)

    def __enter__(self):
        self._scratch = Scratch("pgbouncer", stop='kill -KILL "$(cat pgbouncer.pid)"')
        (self._scratch.path / "pgbouncer.ini").write_text(self._config)
        self._process = self._scratch.spawn(find_binary(), "pgbouncer.ini")
        wait_until(lambda: is_listening(self.port) and any(self._scratch.path.glob("*.pid")))
        return self

    def __exit__(self, *exception):
        self._scratch.close()
        self._process.wait()

    def pooled(self, url):
        """The database at `url`, reached through the pooler."""
        return f"postgresql://postgres@{LOOPBACK}:{self.port}/{database_name(url)}"
