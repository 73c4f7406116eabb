"""The behavioural suite, with the stand-in for Service Bus carrying the messages."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from ferryq.brokers.envelope import from_stamp
from tests.brokers.behaviour import *  # noqa: F403

POLLING = (
    "_servicebus_sender",
    "_pyamqp._connection",
    "_pyamqp.client",
    "_pyamqp.session",
)
POLLING_ON_A_LOOP = (
    "aio._servicebus_receiver_async",
    "_pyamqp.aio._client_async",
    "_pyamqp.aio._connection_async",
    "_pyamqp.aio._session_async",
)


@pytest.fixture(autouse=True)
def short_polls(servicebus, monkeypatch):
    """The SDK's polls suit a distant server, and would add two seconds to every test here."""
    hurried = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(seconds / 20)})
    for module in POLLING:
        monkeypatch.setattr(f"azure.servicebus.{module}.time", hurried)
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda delay: asyncio.sleep(delay / 20)})
    for module in POLLING_ON_A_LOOP:
        monkeypatch.setattr(f"azure.servicebus.{module}.asyncio", hurried)
    # Each receiver would load every public certificate, although the stand-in's AMQP has no TLS.
    monkeypatch.setattr("certifi.where", lambda: servicebus.environment["REQUESTS_CA_BUNDLE"])
    monkeypatch.setattr("azure.servicebus._pyamqp._connection.SOCKET_TIMEOUT", 0.02)


@pytest.fixture(autouse=True)
def small_enough(request):
    if request.node.name == "test_a_body_of_the_largest_size_is_delivered":
        pytest.skip("Service Bus takes 256 KB a message")


@pytest.fixture
def broker_kind():
    return "servicebus"


@pytest.fixture
def waiting_on_broker(servicebus):
    def envelopes(layout):
        return [
            from_stamp(*it) for entity in layout.entities() for it in servicebus.peek(entity.name)
        ]

    return envelopes
