"""What every throwaway server needs: a port, a directory, a user and a sure end."""

import os
import pwd
import shlex
import socket
import subprocess
import tempfile
from pathlib import Path

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


class Scratch:
    """A temporary directory for a server, and a way to run programs as its owner.

    `stop` is a shell command that ends the server. A watcher process runs it and removes the
    directory on `close()`, or when this process dies, so even SIGKILL leaves nothing behind.
    """

    def __init__(self, name, *, stop):
        self.path = Path(tempfile.mkdtemp(prefix=f"ferryq-{name}-"))
        self._options = {"cwd": self.path, "start_new_session": True, "text": True}
        if os.geteuid() == 0:  # Database servers refuse to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.path, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._watcher = self.spawn(
            "sh",
            "-c",
            f"read _; {stop}; rm -rf {shlex.quote(str(self.path))}",
            stdin=subprocess.PIPE,
        )

    def run(self, *command):
        done = subprocess.run(command, capture_output=True, **self._options)
        if done.returncode:
            logs = "".join(log.read_text()[-2000:] for log in self.path.glob("*.log"))
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}{logs}")

    def spawn(self, *command, stdin=subprocess.DEVNULL):
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, stdin=stdin, **silent, **self._options)

    def close(self):
        if self._watcher.poll() is None:
            # A line rather than end of file: a forked child may still hold the pipe open.
            self._watcher.communicate("\n")
