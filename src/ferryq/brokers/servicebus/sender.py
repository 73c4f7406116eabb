"""Sending to one queue or topic, in batches of the size that the namespace allows."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from azure.servicebus import (
    ServiceBusClient,
    ServiceBusMessage,
    ServiceBusMessageBatch,
    ServiceBusSender,
)
from azure.servicebus.exceptions import (
    MessageSizeExceededError,
    ServiceBusQuotaExceededError,
    ServiceBusServerBusyError,
)

from ferryq.brokers.errors import BrokerUnavailable
from ferryq.brokers.servicebus.sdk import translated
from ferryq.errors import CommitUnknown, InvalidMessage, StorageError, Unavailable

Transfer = ServiceBusMessageBatch | ServiceBusMessage

SEND_SECONDS, LARGE_SEND_SECONDS = 30, 120
PREMIUM_BATCH_BYTES = 1024 * 1024
# The SDK copies the first message's id onto a batch, and leaves that out of the batch's size.
UNCOUNTED_BYTES = 1024
_REFUSALS = (ServiceBusServerBusyError, ServiceBusQuotaExceededError)


class Sender:
    """Sends to one entity for one thread at a time, as the SDK's sender is not thread-safe."""

    def __init__(self, client: ServiceBusClient, entity: str) -> None:
        self._client = client
        self._entity = entity
        self._lock = threading.RLock()
        self._sender: ServiceBusSender | None = None

    def pack(self, messages: Sequence[ServiceBusMessage]) -> list[Transfer]:
        """Split messages into batches, in order. One that no batch holds goes alone."""
        with self._connected() as sender:
            limit = sender.create_message_batch().max_size_in_bytes
            transfers: list[Transfer] = []
            for message in messages:
                last = transfers[-1] if transfers else None
                if isinstance(last, ServiceBusMessageBatch) and _fits(last, message):
                    continue
                if _fits(batch := sender.create_message_batch(limit - UNCOUNTED_BYTES), message):
                    transfers.append(batch)
                elif limit >= PREMIUM_BATCH_BYTES or _fits(sender.create_message_batch(), message):
                    transfers.append(message)  # On Premium only the service knows the limit.
                else:
                    raise InvalidMessage(
                        f"message {message.message_id!r} is over the {limit:,} bytes that "
                        "Service Bus takes, with its properties: "
                        "store the content elsewhere and send a reference to it"
                    )
            return transfers

    def send(self, transfer: Transfer) -> None:
        """Return once the namespace has accepted a batch or a large message."""
        seconds = LARGE_SEND_SECONDS if isinstance(transfer, ServiceBusMessage) else SEND_SECONDS
        with self._connected() as sender:
            sender.create_message_batch()  # connects, so that failing to is not an unknown outcome
            try:
                with translated(self._entity), _closed_if_stuck(sender, seconds):
                    sender.send_messages(transfer, timeout=seconds)
            except Unavailable as error:
                if isinstance(error.__context__, _REFUSALS):
                    raise
                raise CommitUnknown(
                    f"a send went unconfirmed and may have arrived: {error}"
                ) from None

    def close(self) -> None:
        """Disconnect until the next use."""
        with self._lock:
            sender, self._sender = self._sender, None
            if sender:
                with suppress(Exception):  # It may be broken already.
                    sender.close()

    @contextmanager
    def _connected(self) -> Iterator[ServiceBusSender]:
        with self._lock:
            try:
                with translated(self._entity):
                    # The SDK's queue and topic senders are the same thing.
                    self._sender = self._sender or self._client.get_queue_sender(self._entity)
                    yield self._sender
            except (StorageError, InvalidMessage) as error:
                # Reconnecting would only add to the load on a namespace that is throttling.
                # After a refusal the next link also learns of limits that have been raised.
                if not isinstance(error, Unavailable):
                    self.close()
                raise


@contextmanager
def _closed_if_stuck(sender: ServiceBusSender, seconds: float) -> Iterator[None]:
    """End a send that outlasts its timeout, as the SDK's does after a refusal without details."""
    stuck = threading.Event()

    def interrupt() -> None:
        stuck.set()
        with suppress(AttributeError):  # The interrupted thread closes it too.
            sender.close()

    timer = threading.Timer(seconds + 1, interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if stuck.is_set():
            timer.join()
            raise BrokerUnavailable(f"Service Bus gave no answer in {seconds} s: try again")


def _fits(batch: ServiceBusMessageBatch, message: ServiceBusMessage) -> bool:
    try:
        batch.add_message(message)
    except MessageSizeExceededError:
        return False
    except Exception as error:  # It only encodes, so the message is at fault.
        raise InvalidMessage(
            f"message {message.message_id!r} cannot be encoded for Service Bus: {error!r}"
        ) from None
    return True
