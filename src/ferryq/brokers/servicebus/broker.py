"""Azure Service Bus as a `Broker`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from azure.servicebus import ServiceBusMessage
from azure.servicebus.management import ServiceBusAdministrationClient

from ferryq.brokers.base import Broker, PerProcess
from ferryq.brokers.consumer import Capacity, Consumer
from ferryq.brokers.envelope import Envelope
from ferryq.brokers.layout import Lane, QueueLayout, TopicLayout
from ferryq.brokers.servicebus import ServiceBus, entities, sdk, wire
from ferryq.brokers.servicebus.consumer import ServiceBusConsumer
from ferryq.brokers.servicebus.sender import Sender


class ServiceBusBroker(Broker):
    name = sdk.NAME
    depth_counts_held = True
    refill_seconds = 0.5

    def __init__(self, setting: str | ServiceBus, patience: float) -> None:
        super().__init__(patience)
        self._setting = setting
        self._namespace = sdk.messaging_client(setting).fully_qualified_namespace
        self._senders: PerProcess[dict[str, Sender]] = PerProcess(dict)

    def __repr__(self) -> str:
        return f"<Service Bus at {self._namespace}>"

    def check_id(self, id: str) -> None:
        wire.check_id(id)

    def publish(self, layout: QueueLayout, envelopes: Sequence[Envelope]) -> None:
        self._check_layout(layout)
        messages: dict[Sender, list[ServiceBusMessage]] = {}
        for envelope in envelopes:
            level = layout.level_of(envelope.priority)
            is_topic = isinstance(layout, TopicLayout)
            sender = self._sender(layout.name if is_topic else Lane(layout.name, level).entity)
            messages.setdefault(sender, []).append(wire.encode(envelope, level))
        # All are packed first, so that an oversized message stops the send before it starts.
        packed = {sender: self._retry(sender.pack, group) for sender, group in messages.items()}
        for sender, batches in packed.items():
            for batch in batches:
                self._retry(sender.send, batch)

    def consume(
        self, lanes: Iterable[Lane], on_arrival: Callable[[], object], capacity: Capacity
    ) -> Consumer:
        return ServiceBusConsumer(
            lambda: sdk.messaging_client(self._setting), lanes, on_arrival, capacity
        )

    def unsubscribe(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            self._retry(self._unsubscribe, lane)

    def close(self) -> None:
        for sender in list(self._senders.get().values()):
            sender.close()

    def _check_layout(self, layout: QueueLayout) -> None:
        entities.check(layout)

    def _provision(self, layout: QueueLayout) -> None:
        with self._administering(layout.name) as admin:
            entities.provision(admin, layout)

    def _depth(self, lane: Lane) -> int:
        with self._administering(lane.entity) as admin:
            return entities.depth(admin, lane)

    def _delete(self, layout: QueueLayout) -> None:
        with self._administering(layout.name) as admin:
            entities.delete(admin, layout)

    def _unsubscribe(self, lane: Lane) -> None:
        with self._administering(lane.entity) as admin:
            entities.unsubscribe(admin, lane)

    def _sender(self, entity: str) -> Sender:
        senders = self._senders.get()
        if entity not in senders:
            senders.setdefault(entity, Sender(sdk.messaging_client(self._setting), entity))
        return senders[entity]

    @contextmanager
    def _administering(self, entity: str) -> Iterator[ServiceBusAdministrationClient]:
        with sdk.translated(entity), sdk.administration_client(self._setting) as admin:
            yield admin
