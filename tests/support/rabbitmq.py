"""Real RabbitMQ servers for tests and benchmarks, alone or as a cluster, on loopback only."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.servers import LOOPBACK, Scratch, free_port, is_listening
from tests.support.waiting import wait_until

HOW_TO_INSTALL = "RabbitMQ is missing: apt-get install rabbitmq-server"
# The folder into which unpack_rabbitmq_4.sh has put another version, if tests are to use that.
ROOT = Path(os.environ.get("FERRYQ_TEST_RABBITMQ", "/")).resolve()
# Debian's wrappers in /usr/sbin switch to the system's own user and data directory.
SCRIPTS = ROOT / "usr/lib/rabbitmq/bin"
USER, PASSWORD = "ferryq", "rabbit-test-password"
PROTOCOL_HEADER, METHOD_FRAME = b"AMQP\x00\x00\x09\x01", b"\x01"
ERLANG_FLAGS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
NO_BUSY_WAITING = "+sbwt none +sbwtdcpu none +sbwtdio none"


def is_installed():
    return (SCRIPTS / "rabbitmq-server").exists()


class RabbitMQ:
    """`with RabbitMQ(nodes=3) as cluster`. `settings` are more lines for rabbitmq.conf."""

    def __init__(self, nodes=1, settings=""):
        self._names = [f"rabbit{number}@localhost" for number in range(nodes)]
        self._settings = settings

    def __enter__(self):
        self._scratch = Scratch(
            "rabbitmq", stop='for file in *.group; do kill -s KILL -- "-$(cat "$file")"; done'
        )
        try:
            self._start()
        except BaseException:
            self._scratch.close()
            raise
        return self

    def __exit__(self, *error):
        self._scratch.close()

    @property
    def url(self):
        hosts = ",".join(f"{LOOPBACK}:{node.port}" for node in self.nodes)
        return f"amqp://{USER}:{PASSWORD}@{hosts}/%2F"

    @property
    def port(self):
        return self.nodes[0].port

    def control(self, *arguments):
        return next(node for node in self.nodes if node.is_running).control(*arguments)

    def drop_connections(self):
        self.control("close_all_connections", "--global", "dropped by a test")

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        for node in self.nodes:
            node.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for node in self.nodes:
                node.signal(signal.SIGCONT)

    def leader(self, queue):
        """The node that leads this queue. Give its name on the broker, such as `orders.high`."""
        listing = self.control("list_queues", "name", "leader")
        name = re.search(rf"^{re.escape(queue)}\t(\S+)", listing, re.MULTILINE)[1]
        return next(node for node in self.nodes if node.name == name)

    def kill_leader(self, queue):
        leader = self.leader(queue)
        leader.kill()
        return leader

    def _start(self):
        port = free_port()
        environment = {
            "PATH": f"{ROOT / 'usr/lib/erlang/bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self._scratch.path),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(port),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{ERLANG_FLAGS} {NO_BUSY_WAITING}",
            "RABBITMQ_CTL_ERL_ARGS": f"{ERLANG_FLAGS} {NO_BUSY_WAITING}",
        }
        # Erlang would otherwise start a port mapper that listens everywhere and never ends.
        self._port_mapper = Server("epmd", "epmd", port, self._scratch, environment)
        self._port_mapper.start()
        settings = (
            "cluster_formation.peer_discovery_backend = classic_config\n"
            f"cluster_formation.classic_config.nodes.1 = {self._names[0]}\n"
            f"default_user = {USER}\ndefault_pass = {PASSWORD}\n{self._settings}\n"
        )
        self.nodes = [Node(name, self._scratch, environment, settings) for name in self._names]
        for node in self.nodes:
            node.start()


class Server:
    """A program and its children. It keeps its data and its port through `kill` and `start`."""

    def __init__(self, name, program, port, scratch, environment):
        self.name, self.port = name, port
        self._program, self._scratch, self._environment = program, scratch, environment
        self._group_file = scratch.path / f"{name}.group"
        self._process = None

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        variables = [f"{name}={value}" for name, value in self._environment.items()]
        self._process = self._scratch.spawn("env", "-i", *variables, self._program)
        self._group_file.write_text(str(self._process.pid))
        wait_until(lambda: self.answers() or not self.is_running, timeout=90)
        if not self.is_running:
            logs = "".join(log.read_text()[-2000:] for log in self._scratch.path.glob("*.log"))
            raise RuntimeError(f"{self.name} did not start:\n{logs}")

    def answers(self):
        return is_listening(self.port)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.wait()
        self._group_file.unlink()


class Node(Server):
    def __init__(self, name, scratch, environment, settings):
        port = free_port()
        config, plugins = scratch.path / f"{name}.conf", scratch.path / "plugins"
        config.write_text(f"listeners.tcp.1 = {LOOPBACK}:{port}\n{settings}")
        plugins.write_text("[].")
        environment = environment | {
            "RABBITMQ_NODENAME": name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_CONF_ENV_FILE": os.devnull,
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(plugins),
            "RABBITMQ_MNESIA_BASE": str(scratch.path),
            "RABBITMQ_LOG_BASE": str(scratch.path),
        }
        super().__init__(name, SCRIPTS / "rabbitmq-server", port, scratch, environment)

    def answers(self):
        """An open port is not enough: it must greet a client."""
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port), 5) as client:
            client.sendall(PROTOCOL_HEADER)
            return client.recv(1) == METHOD_FRAME
        return False

    def control(self, *arguments):
        """Run rabbitmqctl against this node, and return what it prints."""
        port = str(free_port())
        own_port = {"RABBITMQ_CTL_DIST_PORT_MIN": port, "RABBITMQ_CTL_DIST_PORT_MAX": port}
        return subprocess.check_output(
            [SCRIPTS / "rabbitmqctl", "--silent", *arguments],
            env=self._environment | own_port,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=60,
        )
