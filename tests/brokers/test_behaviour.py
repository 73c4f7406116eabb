"""The behavioural suite again, with RabbitMQ carrying the messages.

A test that meets a feature which the broker refuses is skipped under that feature's name.
"""

from contextlib import closing
from pathlib import Path

import pytest

from ferryq.brokers import open_broker
from ferryq.brokers.rabbitmq.broker import RabbitMQBroker
from tests.behaviour import conftest as behaviour
from tests.brokers.helpers import Recollected

globals().update({name: it for name, it in vars(behaviour).items() if name[0] != "_"})
suites = Recollected(sorted(Path(behaviour.__file__).parent.glob("test_*.py")))

# What holds only for messages that are rows in the database.
DIFFERENT = {}


@pytest.fixture
def database(postgres_url):
    return postgres_url


@pytest.fixture(autouse=True)
def on_rabbitmq(request, rabbitmq, monkeypatch):
    """Every app in the test uses the broker, and its queues are provisioned as they are met."""
    if reason := DIFFERENT.get(request.node.originalname):
        pytest.skip(reason)
    for mark in request.node.iter_markers("needs"):
        pytest.skip(f"needs {', '.join(mark.args)}")
    layouts = {}

    def provisioning(method):
        def provision_first(broker, layout, *arguments):
            if layouts.get(layout.name) != layout:
                broker.provision([layout])
                layouts[layout.name] = layout
            return method(broker, layout, *arguments)

        return provision_first

    monkeypatch.setenv("FERRYQ_BROKER", rabbitmq.url)
    monkeypatch.setattr(RabbitMQBroker, "publish", provisioning(RabbitMQBroker.publish))
    monkeypatch.setattr(RabbitMQBroker, "depth", provisioning(RabbitMQBroker.depth))
    monkeypatch.setattr(RabbitMQBroker, "require", lambda _, name: pytest.skip(f"refuses {name}"))
    yield
    with closing(open_broker(rabbitmq.url)) as broker:
        for layout in layouts.values():
            broker.delete(layout)
