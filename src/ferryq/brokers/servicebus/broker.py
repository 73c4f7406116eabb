"""Azure Service Bus as a `Broker`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from azure.servicebus import ServiceBusMessage

from ferryq.brokers.base import Broker, PerProcess
from ferryq.brokers.consumer import Capacity, Consumer
from ferryq.brokers.envelope import Envelope
from ferryq.brokers.layout import Entity, QueueLayout, TopicLayout
from ferryq.brokers.servicebus import ServiceBus, management, sdk, wire
from ferryq.brokers.servicebus.consumer import ServiceBusConsumer
from ferryq.brokers.servicebus.sender import Sender

T = TypeVar("T")


class ServiceBusBroker(Broker):
    """Keeps each entity as a queue or a subscription of one namespace."""

    name = sdk.NAME
    depth_counts_held = True
    refill_seconds = 0.5

    def __init__(self, setting: str | ServiceBus, retry_seconds: float) -> None:
        super().__init__(retry_seconds)
        self._setting = setting
        self._namespace = sdk.messaging_client(setting).fully_qualified_namespace
        self._senders: PerProcess[dict[str, Sender]] = PerProcess(dict)

    def __repr__(self) -> str:
        return f"<Service Bus at {self._namespace}>"

    def check_id(self, id: str) -> None:
        wire.check_id(id)

    def check_envelope(self, envelope: Envelope) -> None:
        wire.labels(envelope)

    def publish(self, layout: QueueLayout, envelopes: Sequence[Envelope]) -> None:
        self._check_layout(layout)
        messages: dict[Sender, list[ServiceBusMessage]] = {}
        for envelope in envelopes:
            level = layout.level_of(envelope.priority)
            is_topic = isinstance(layout, TopicLayout)
            sender = self._sender(layout.name if is_topic else Entity(layout.name, level).name)
            messages.setdefault(sender, []).append(wire.encode(envelope, level))
        # All are packed first, so that an oversized message stops the send before it starts.
        packed = {sender: self._retry(sender.pack, group) for sender, group in messages.items()}
        for sender, transfers in packed.items():
            for transfer in transfers:
                self._retry(sender.send, transfer)

    def consume(
        self, entities: Iterable[Entity], on_arrival: Callable[[], object], capacity: Capacity
    ) -> Consumer:
        return ServiceBusConsumer(self._setting, entities, on_arrival, capacity)

    def unsubscribe(self, entities: Iterable[Entity]) -> None:
        for entity in entities:
            self._retry(self._administer, management.unsubscribe, entity)

    def close(self) -> None:
        for sender in list(self._senders.get().values()):
            sender.close()

    def _check_layout(self, layout: QueueLayout) -> None:
        management.check(layout)

    def _provision(self, layout: QueueLayout) -> None:
        self._administer(management.provision, layout)

    def _depth(self, entity: Entity) -> int:
        return self._administer(management.depth, entity)

    def _delete(self, layout: QueueLayout) -> None:
        self._administer(management.delete, layout)

    def _administer(self, operation: Callable[..., T], subject: QueueLayout | Entity) -> T:
        with sdk.translated(subject.name), sdk.administration_client(self._setting) as admin:
            return operation(admin, subject)

    def _sender(self, entity: str) -> Sender:
        senders = self._senders.get()
        if entity not in senders:
            senders.setdefault(entity, Sender(sdk.messaging_client(self._setting), entity))
        return senders[entity]
