"""A stand-in for a Service Bus namespace, on loopback, that the real SDK can use.

It keeps messages in memory and checks no credentials. It tests our adapter, not Azure.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.servers import LOOPBACK

HOW_TO_INSTALL = (
    "The Service Bus stand-in is missing parts: "
    "apt-get install openssl gcc python3-dev libssl-dev pkg-config; pip install python-qpid-proton"
)
KEY = "service-bus-test-key"


def is_installed():
    return bool(find_spec("proton") and shutil.which("openssl"))


class LocalServiceBus:
    """Connect to `connection_string`, with `environment` set so that the SDK trusts it."""

    def __init__(self, lock_seconds=30):
        self._lock_seconds = lock_seconds

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="ferryq-servicebus-")
        certificate, key = (Path(self._directory.name, name) for name in ("cert.pem", "key.pem"))
        request = (
            "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
            f"-subj /CN={LOOPBACK} -addext subjectAltName=IP:{LOOPBACK}"
        )
        subprocess.run(
            [*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
        )
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.server", certificate, key],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.port = int(self._process.stdout.readline())
        self.connection_string = (
            f"Endpoint=sb://{LOOPBACK}:{self.port};SharedAccessKeyName=test;"
            f"SharedAccessKey={KEY};UseDevelopmentEmulator=true"
        )
        self.environment = {"REQUESTS_CA_BUNDLE": str(certificate), "no_proxy": LOOPBACK}
        self.set_lock_seconds(self._lock_seconds)
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()
        self._directory.cleanup()

    def set_lock_seconds(self, seconds):
        self._command("set_lock_seconds", seconds)

    def throttle(self, sends):
        """Answer "server busy" to that many sends. Returns how many were left from before."""
        return self._command("throttle", sends)

    def set_premium(self, premium=True):
        self._command("set_premium", premium)

    def slow_down(self, settlement_seconds=0, deliveries_a_tick=None):
        """Take that long over each settlement, and deliver only so many messages in 50 ms."""
        self._command("slow_down", settlement_seconds, deliveries_a_tick)

    def settlements_under_way(self):
        return self._command("count_settlements_under_way")

    def lookups(self):
        """When each entity was looked up, as for its depth, since the last call."""
        return self._command("take_lookups")

    def keep_sending(self, topic, properties):
        """Have another producer send to a topic after every change to the namespace's entities."""
        self._command("keep_sending", topic, properties)

    def expire(self, entity):
        self._command("expire", entity.replace("/", "/subscriptions/"))

    def credits(self):
        """What the Standard tier would have charged since the last call."""
        return self._command("take_credits")

    def lose_locks(self):
        self._command("lose_locks")

    def drop_connections(self):
        self._command("drop_connections")

    def depth(self, entity):
        return self._command("count_active", entity.replace("/", "/subscriptions/"))

    def renewals(self):
        return self._command("count_renewals")

    def dead_letters(self, entity):
        return self._command("count_dead_letters", entity.replace("/", "/subscriptions/"))

    def peek(self, entity):
        """The properties and the body of each message that waits in a queue or subscription."""
        waiting = self._command("peek", entity.replace("/", "/subscriptions/"))
        return [(properties, bytes.fromhex(body)) for properties, body in waiting]

    def reset(self):
        """Delete every entity, and undo all that a test has set."""
        self._command("delete_all")
        self.throttle(0)
        self.slow_down()
        self.set_premium(False)
        self.set_lock_seconds(self._lock_seconds)

    def _command(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())
