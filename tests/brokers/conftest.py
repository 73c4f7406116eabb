import os
import types
import uuid
from contextlib import ExitStack, closing

import pika
import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage

import ferryq
from ferryq.brokers import open_broker
from ferryq.brokers.declared import layout_of
from ferryq.brokers.layout import QueueLayout
from tests.brokers.helpers import Inbox, PatientApp, Recollected, Shop
from tests.support import rabbitmq as rabbit
from tests.support import servicebus as bus
from tests.support.proxy import Proxy
from tests.support.requirements import require

REAL_NAMESPACE = os.environ.get("FERRYQ_TEST_SERVICEBUS")


class ModuleCopy(pytest.Module):
    """A copy, because pytest finds the fixtures of any one module object only once."""

    def _getobj(self):
        original = super()._getobj()
        copy = types.ModuleType(original.__name__)
        vars(copy).update(vars(original))
        return copy


def pytest_pycollect_makeitem(collector, obj):
    if not isinstance(obj, Recollected):
        return None
    return [
        ModuleCopy.from_parent(collector, path=path, nodeid=f"{collector.nodeid}::{path.name}")
        for path in obj.paths
    ]


@pytest.fixture(scope="session")
def rabbitmq():
    require(rabbit.is_installed(), rabbit.HOW_TO_INSTALL)
    with rabbit.RabbitMQ() as server:
        yield server


@pytest.fixture(scope="session")
def shared_servicebus():
    require(bus.is_installed(), bus.HOW_TO_INSTALL)
    with bus.LocalServiceBus() as server:
        yield server


@pytest.fixture
def servicebus(shared_servicebus, monkeypatch):
    """The local stand-in, for tests that cause failures on demand."""
    if REAL_NAMESPACE:
        pytest.skip("a real namespace cannot be made to fail on demand")
    for name, value in shared_servicebus.environment.items():
        monkeypatch.setenv(name, value)
    yield shared_servicebus
    shared_servicebus.reset()


@pytest.fixture(params=["rabbitmq", "servicebus"])
def broker_kind(request):
    """A module that tests one broker overrides this."""
    return request.param


@pytest.fixture
def broker_server(request, broker_kind):
    return request.getfixturevalue(broker_kind)


@pytest.fixture
def broker_setting(request, broker_kind):
    """What `App(broker=...)` takes. Tests share the server, so use `scratch_name`."""
    if broker_kind == "rabbitmq":
        return request.getfixturevalue("rabbitmq").url
    return REAL_NAMESPACE or request.getfixturevalue("servicebus").connection_string


@pytest.fixture
def broker_proxy(broker_server):
    with Proxy(broker_server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_app(postgres_url, broker_setting, broker_proxy):
    """An app that reaches the broker through `broker_proxy`."""
    with closing(ferryq.App(postgres_url, broker=broker_proxy.in_front_of(broker_setting))) as app:
        yield app


@pytest.fixture
def scratch_name():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def broker(broker_setting):
    with closing(open_broker(broker_setting)) as broker:
        yield broker


@pytest.fixture
def provision(broker):
    """Creates a layout's entities, and deletes them after the test."""
    with ExitStack() as stack:

        def provision(layout):
            stack.callback(broker.delete, layout)
            broker.provision([layout])
            return layout

        yield provision


@pytest.fixture
def queue(provision, scratch_name):
    """A queue with the one level `normal`."""
    return provision(QueueLayout(scratch_name, {"normal": 0}))


@pytest.fixture
def consume(broker, provision):
    """Starts an `Inbox`. It is closed before its entities are deleted."""
    with ExitStack() as stack:
        yield lambda layout, *capacity: stack.enter_context(
            closing(Inbox(broker, layout, *capacity))
        )


@pytest.fixture
def open_app(postgres_url, broker_setting, broker):
    """Makes apps on one database and one broker. Their entities are deleted after the test."""
    apps = []

    def open_app():
        apps.append(PatientApp(postgres_url, broker=broker_setting))
        return apps[-1]

    yield open_app
    for app in apps:
        declarations = app.store.declarations()
        for name in [*app.queues, *app.topics]:
            if declarations[name].provisioned and not declarations[name].topic:
                broker.delete(layout_of(declarations, name))
        app.close()


@pytest.fixture
def shop(open_app, postgres_url, scratch_name):
    """A provisioned queue, and a table for its handlers to write to."""
    return Shop(open_app(), postgres_url, scratch_name)


@pytest.fixture
def send_as_other_producer(broker_kind, broker_setting, scratch_name):
    def to_rabbitmq(body, id=None, properties=None):
        with pika.BlockingConnection(pika.URLParameters(broker_setting)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            labels = pika.BasicProperties(message_id=id, headers=properties)
            channel.basic_publish("", scratch_name, body, labels)

    def to_servicebus(body, id=None, properties=None):
        message = ServiceBusMessage(body, application_properties=properties)
        message.message_id = id
        sender.send_messages(message)

    if broker_kind == "rabbitmq":
        yield to_rabbitmq
    else:
        sender = ServiceBusClient.from_connection_string(broker_setting).get_queue_sender(
            scratch_name
        )
        with closing(sender):
            yield to_servicebus
