"""Brokers. The transports carry envelopes; `store` and `source` join them to the database."""

from ferryq.brokers.base import Broker
from ferryq.brokers.servicebus import ServiceBus
from ferryq.errors import ConfigError, needing_extra

__all__ = ["Broker", "ServiceBus", "open_broker"]


def open_broker(setting: str | ServiceBus, *, patience: float = 15) -> Broker:
    """Pick the transport that a `broker` setting names. It connects on first use.

    `patience` is how many seconds an operation keeps trying through passing trouble.
    """
    if isinstance(setting, str) and setting.startswith(("amqp://", "amqps://")):
        with needing_extra("rabbitmq"):
            from ferryq.brokers.rabbitmq.broker import RabbitMQBroker
        return RabbitMQBroker(setting, patience)
    if isinstance(setting, ServiceBus) or "endpoint=sb://" in str(setting).lower():
        with needing_extra("servicebus"):
            from ferryq.brokers.servicebus.broker import ServiceBusBroker
        return ServiceBusBroker(setting, patience)
    # The setting is not shown, as it may hold a password.
    raise ConfigError(
        "broker must be an amqp:// or amqps:// URL, a Service Bus connection string "
        "(Endpoint=sb://...), or ferryq.ServiceBus(namespace, credential)"
    )
