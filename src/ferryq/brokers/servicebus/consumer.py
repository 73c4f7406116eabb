"""Receiving from Service Bus: each entity has a thread, whose event loop alone uses its receiver.

The service settles one message a call, and each call waits for its answer. So the calls are made
together, on the SDK's asynchronous client, and share a round trip with the next receive.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from azure.servicebus.aio import ServiceBusReceiver
from azure.servicebus.exceptions import MessageLockLostError

from ferryq.brokers.base import CLOSE_SECONDS, RECONNECT_SECONDS
from ferryq.brokers.consumer import Buffer, Capacity, Consumer, Delivery
from ferryq.brokers.layout import Entity
from ferryq.brokers.servicebus import ServiceBus, wire
from ferryq.brokers.servicebus.sdk import receiving_client, translated
from ferryq.errors import FerryqError

# One frame can answer many calls, and the others learn of it only when their own reads time out.
# So a round can take this much longer than its answers.
READ_SECONDS = 0.02
RECEIVE_SECONDS = 0.1
# Each waiting call has a read of its own. With many more, those would time out before their turn.
OVERLAPPED_CALLS = 200
# After this long at renewals, it is time to settle and receive again.
RENEWING_SECONDS = 0.3
RENEW_SECONDS = 10
# Renew at least this often, in case our clock is behind the one that set the lock.
MAX_RENEWAL_SECONDS = 20
STANDARD_MESSAGE_BYTES = 256 * 1024


class ServiceBusConsumer(Consumer):
    """Consumes each entity on a connection of its own, and renews the locks that it holds."""

    def __init__(
        self,
        setting: str | ServiceBus,
        entities: Iterable[Entity],
        on_arrival: Callable[[], object],
        capacity: Capacity,
    ) -> None:
        super().__init__(entities, on_arrival, capacity)
        self._readers = {
            entity: _Reader(setting, entity, buffer, on_arrival, self._closing)
            for entity, buffer in self._buffers.items()
        }
        for reader in self._readers.values():
            reader.start()

    def close(self) -> None:
        self._closing.set()
        room = None
        # For as long as messages are being settled or given back.
        while room != (room := [buffer.room() for buffer in self._buffers.values()]):
            deadline = time.monotonic() + CLOSE_SECONDS
            for reader in self._readers.values():
                reader.join(max(0, deadline - time.monotonic()))

    def settling(self, entity: Entity) -> int:
        return len(self._readers[entity].completed)

    def _complete(self, entity: Entity, deliveries: list[Delivery]) -> None:
        self._readers[entity].complete(deliveries)


class _Reader(threading.Thread):
    """Receives and settles one entity's messages in rounds, and renews locks between them."""

    def __init__(
        self,
        setting: str | ServiceBus,
        entity: Entity,
        buffer: Buffer,
        on_arrival: Callable[[], object],
        closing: threading.Event,
    ) -> None:
        super().__init__(name=f"ferryq-servicebus-{entity.name}", daemon=True)
        self.completed: deque[Delivery] = deque()
        """What is to be settled, and is not yet on its way."""
        self._has_completed = threading.Event()
        self._setting = setting
        self._entity = entity
        self._buffer = buffer
        self._on_arrival = on_arrival
        self._closing = closing
        self._renew_at: dict[Delivery, float] = {}
        self._expected_bytes = STANDARD_MESSAGE_BYTES
        """The size that the next messages are assumed to have, going by the largest of late."""

    def complete(self, deliveries: list[Delivery]) -> None:
        """Have these settled in the next rounds. Any thread may call this."""
        self.completed.extend(deliveries)
        self._has_completed.set()

    def run(self) -> None:
        # One loop outlasts the connections, since the SDK leaves a broken one to the collector.
        with asyncio.Runner() as loop:
            while not self._closing.is_set():
                try:
                    with translated(self._entity.name):
                        loop.run(self._serve())
                except FerryqError as error:
                    self._buffer.error = error
                self._lose(list(self._renew_at))  # Locks go with their connection.
                self._closing.wait(RECONNECT_SECONDS)

    async def _serve(self) -> None:
        async with self._new_receiver() as receiver:
            self._buffer.error = None
            while not self._closing.is_set():
                await self._round(receiver)
                await self._renew(receiver)
            while self.completed:
                async with _overlapping() as start:
                    for delivery in self._next_completed():
                        start(self._settle(receiver, delivery))
            while held := list(self._renew_at)[:OVERLAPPED_CALLS]:
                async with _overlapping() as start:
                    for delivery in held:
                        start(self._abandon(receiver, delivery))

    def _new_receiver(self) -> ServiceBusReceiver:
        client = receiving_client(self._setting)
        name, _, subscription = self._entity.name.partition("/")
        if subscription:
            return client.get_subscription_receiver(name, subscription, socket_timeout=READ_SECONDS)
        return client.get_queue_receiver(name, socket_timeout=READ_SECONDS)

    async def _round(self, receiver: ServiceBusReceiver) -> None:
        self._has_completed.clear()
        async with _overlapping() as start:
            calls = [start(self._settle(receiver, each)) for each in self._next_completed()]
            if not (calls or self._due()) and min(self._buffer.room()) <= 0:
                await asyncio.sleep(0)  # The SDK's task that keeps the connection alive needs it.
                self._has_completed.wait(READ_SECONDS)
            # The SDK gives back a message that a call reads while no receive is open, and later
            # ones overtake it. So receive until all that was asked for has come, or the calls end.
            while min(room := self._buffer.room()) > 0:
                if await self._receive(receiver, room) or all(call.done() for call in calls):
                    break

    async def _receive(self, receiver: ServiceBusReceiver, room: Capacity) -> bool:
        """Ask for what there is room for, and tell whether all of it came."""
        fitting = max(1, room.bytes // self._expected_bytes)
        count = min(room.messages, fitting, OVERLAPPED_CALLS)
        if not (messages := await receiver.receive_messages(count, RECEIVE_SECONDS)):
            return False
        self._expected_bytes = self._expected_bytes // 2 + 1
        for message in messages:
            envelope = wire.decode(message, self._entity.name)
            delivery = Delivery(self._entity, envelope, bool(message.delivery_count), message)
            delivery.followed = len(messages) == count
            self._expected_bytes = max(self._expected_bytes, len(envelope.body))
            self._schedule_renewal(delivery)
            self._buffer.add(delivery)
        self._on_arrival()
        return len(messages) == count

    def _next_completed(self) -> list[Delivery]:
        """Stop holding some completed messages, and give those whose locks remain to be settled.

        If a settlement fails, its message is delivered again, as after any lost lock.
        """
        count = min(len(self.completed), OVERLAPPED_CALLS)
        completed = [self.completed.popleft() for _ in range(count)]
        locked = [each for each in completed if self._renew_at.pop(each, None) is not None]
        self._buffer.remove(locked)
        return locked

    async def _settle(self, receiver: ServiceBusReceiver, delivery: Delivery) -> None:
        with suppress(MessageLockLostError):
            await receiver.complete_message(delivery.handle)

    async def _abandon(self, receiver: ServiceBusReceiver, delivery: Delivery) -> None:
        with suppress(MessageLockLostError):
            await receiver.abandon_message(delivery.handle)
        del self._renew_at[delivery]
        self._buffer.remove([delivery])

    def _due(self) -> list[Delivery]:
        """Give the messages whose locks must be renewed, the most pressing first."""
        now = time.monotonic()
        due = (each for each, renew_at in self._renew_at.items() if renew_at <= now)
        return sorted(due, key=self._renew_at.__getitem__)

    async def _renew(self, receiver: ServiceBusReceiver) -> None:
        """Renew one lock at a time, as overlapped renewals break the SDK's management link."""
        end = time.monotonic() + RENEWING_SECONDS
        for delivery in self._due():
            try:
                await receiver.renew_message_lock(delivery.handle, timeout=RENEW_SECONDS)
                self._schedule_renewal(delivery)
            except MessageLockLostError:
                self._lose([delivery])
            if time.monotonic() > end:
                return

    def _schedule_renewal(self, delivery: Delivery) -> None:
        remaining = (delivery.handle.locked_until_utc - datetime.now(UTC)).total_seconds()
        self._renew_at[delivery] = time.monotonic() + min(remaining / 3, MAX_RENEWAL_SECONDS)

    def _lose(self, deliveries: list[Delivery]) -> None:
        self._buffer.lose(deliveries)
        for delivery in deliveries:
            del self._renew_at[delivery]


@asynccontextmanager
async def _overlapping() -> AsyncIterator[Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]]:
    """Give a function that starts calls, and await them. The first to fail cancels the rest."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks.create_task
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
