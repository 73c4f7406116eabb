"""The behavioural suite again, with RabbitMQ carrying the messages.

A test of a feature that the broker refuses is skipped under that feature's name.
"""

from contextlib import closing
from pathlib import Path

import pika
import pytest

from ferryq.brokers import open_broker, packing
from ferryq.brokers.declared import layout_of
from ferryq.brokers.layout import QueueLayout
from ferryq.brokers.rabbitmq import wire
from ferryq.brokers.rabbitmq.broker import RabbitMQBroker
from ferryq.destination import Destination
from ferryq.letters import letters
from ferryq.storage import browsing
from ferryq.storage.rows import State
from tests.behaviour import conftest as behaviour
from tests.brokers.helpers import Recollected
from tests.support.waiting import wait_until

globals().update({name: it for name, it in vars(behaviour).items() if not name.startswith("_")})
pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")

# These are about a handler's SQL and the database's load, whatever brings the messages.
LEFT_OUT = ("test_guards.py", "test_footprint.py")
files = Path(behaviour.__file__).parent.glob("test_*.py")
suites = Recollected(sorted(file for file in files if file.name not in LEFT_OUT))

# The differences that docs/brokers.md states, and a part of the id of each test that meets one.
DIFFERENCES = {
    "an id is remembered only for its window": [
        "test_an_id_that_is_still_in_the_queue",
        "test_racing_senders_store_each_id_once[0]",
    ],
    "a retry goes ahead of the broker's messages": ["test_rule_3_an_abort_rolls_back_all"],
    "`running` is counted a moment late": ["test_a_running_worker_follows_pause_and_resume"],
}


@pytest.fixture
def database(request):
    """PostgreSQL, unless the test is about SQLite."""
    on_sqlite = getattr(request, "param", None) == "sqlite"
    return request.getfixturevalue("sqlite_path" if on_sqlite else "postgres_url")


@pytest.fixture(autouse=True)
def supported(request, monkeypatch):
    def skip(feature):
        pytest.skip(f"RabbitMQ refuses {feature}")

    for difference, names in DIFFERENCES.items():
        if any(name in request.node.name for name in names):
            pytest.skip(f"with a broker, {difference}")
    needs = {feature for mark in request.node.iter_markers("needs") for feature in mark.args}
    for feature in sorted(needs & RabbitMQBroker.unsupported.keys()):
        skip(feature)
    monkeypatch.setattr(RabbitMQBroker, "require", lambda _, feature: skip(feature))


@pytest.fixture(autouse=True)
def through_rabbitmq(supported, request, rabbitmq, monkeypatch):
    """Every app in the test uses the broker, and its queues are provisioned as they are met."""
    broker, layouts = open_broker(rabbitmq.url), {}

    def provision(layout):
        if layouts.get(layout.name) != layout:
            broker.provision([layout])
            layouts[layout.name] = layout

    def provisioning(method):
        return lambda self, layout, *rest: provision(layout) or method(self, layout, *rest)

    monkeypatch.setenv("FERRYQ_BROKER", rabbitmq.url)
    monkeypatch.setattr(RabbitMQBroker, "publish", provisioning(RabbitMQBroker.publish))
    monkeypatch.setattr(RabbitMQBroker, "depth", provisioning(RabbitMQBroker.depth))
    monkeypatch.setattr(Destination, "peek", peeking_at(rabbitmq.url))
    with closing(broker):
        if "spawn" in request.fixturenames:
            provision(QueueLayout("orders"))
        yield
        for layout in layouts.values():
            broker.delete(layout)


def peeking_at(url):
    """Tests peek to see what was sent. A user may not, since it counts as a delivery."""

    def peek(queue, limit=20, *, state="ready"):
        if state != "ready":
            return list(queue.browse(limit, state=state))
        store = queue.app.store
        store._relay.step()
        with store.reading() as link:
            found = list(browsing.listed(link, queue.name, State.READY, None))
        declarations = store.declarations()
        layout = layout_of(declarations, queue.name)
        depths = store.broker.depth(layout)
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            for lane in (lane for lane, depth in depths.items() for _ in range(depth)):
                envelope = wire.decode(*channel.basic_get(lane.entity)[1:])
                row = packing.row_of(declarations, queue.name, envelope, 0)
                found.append(browsing.Stored(row, State.READY, None, None))
        wait_until(lambda: store.broker.depth(layout) == depths)
        found.sort(key=lambda stored: -stored.row.priority)
        return [letter for stored in found for letter in letters(stored)][:limit]

    return peek
