"""Brokers. The transports carry envelopes; `store` and `source` join them to the database."""

from collections.abc import Iterator
from contextlib import contextmanager

from ferryq.brokers.base import Broker
from ferryq.brokers.servicebus import ServiceBus
from ferryq.errors import ConfigError

__all__ = ["Broker", "ServiceBus", "open_broker"]


def open_broker(setting: str | ServiceBus, *, patience: float = 15) -> Broker:
    """Pick the transport that a `broker` setting names. It connects on first use.

    `patience` is how many seconds an operation keeps trying through passing trouble.
    """
    if isinstance(setting, str) and setting.startswith(("amqp://", "amqps://")):
        with _needing_extra("rabbitmq"):
            from ferryq.brokers.rabbitmq.broker import RabbitMQBroker
        return RabbitMQBroker(setting, patience)
    if isinstance(setting, ServiceBus) or "endpoint=sb://" in str(setting).lower():
        with _needing_extra("servicebus"):
            from ferryq.brokers.servicebus.broker import ServiceBusBroker
        return ServiceBusBroker(setting, patience)
    # The setting is not shown, as it may hold a password.
    raise ConfigError(
        "broker must be an amqp:// or amqps:// URL, a Service Bus connection string "
        "(Endpoint=sb://...), or ferryq.ServiceBus(namespace, credential)"
    )


@contextmanager
def _needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f'this broker needs the module {error.name}: pip install "ferryq[{extra}]"'
        ) from None
