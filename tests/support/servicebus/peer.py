"""The stand-in's AMQP 1.0 side: sending, peek-lock receiving, settlement and lock renewal."""

import time
import uuid
from urllib.parse import urlparse

from proton import (
    UNDESCRIBED,
    Array,
    Condition,
    Data,
    Delivery,
    Handler,
    Message,
    Terminus,
    int32,
    symbol,
    timestamp,
)

from tests.support.servers import LOOPBACK

SIZE_LIMIT = 256 * 1024
TICK_SECONDS = 0.05
DATA_SECTION = 0x75
LOCK_LOST = "com.microsoft:message-lock-lost"


class Peer(Handler):
    def __init__(self, namespace, port, listening):
        self._namespace = namespace
        self._port = port
        self._listening = listening
        self._outgoing = []

    def on_unhandled(self, method, event):
        """Proton calls this for every event, so each is handled under the mutex."""
        if handle := getattr(self, f"_{method}", None):
            with self._namespace.mutex:
                handle(event)

    def _on_reactor_init(self, event):
        event.container.listen(f"{LOOPBACK}:{self._port}")
        event.container.schedule(TICK_SECONDS, self)
        self._listening.set()

    def _on_timer_task(self, event):
        self._namespace.lose_locks(lambda lock: lock.until < time.time())
        self._deliver()
        event.container.schedule(TICK_SECONDS, self)

    def _on_connection_remote_open(self, event):
        event.connection.container = "test-peer"
        event.connection.open()

    def _on_connection_remote_close(self, event):
        self._on_transport_closed(event)
        event.connection.close()

    def _on_transport_closed(self, event):
        for link in [link for link in self._outgoing if link.connection == event.connection]:
            self._forget(link)

    def _on_session_remote_open(self, event):
        event.session.open()

    def _on_session_remote_close(self, event):
        event.session.close()

    def _on_link_remote_open(self, event):
        link = event.link
        path = path_of(link.remote_source if link.is_sender else link.remote_target)
        if not is_control(path) and path not in self._namespace.entities:
            # AMQP refuses a link by attaching it to nothing, and then detaching it.
            link.source.type = link.target.type = Terminus.UNSPECIFIED
            link.open()
            link.condition = not_found(path)
            link.close()
            return
        link.source.copy(link.remote_source)
        link.target.copy(link.remote_target)
        link.snd_settle_mode = link.remote_snd_settle_mode
        link.rcv_settle_mode = link.remote_rcv_settle_mode
        link.max_message_size = SIZE_LIMIT
        link.open()
        if link.is_sender:
            self._outgoing.append(link)
        else:
            link.flow(1000)

    def _on_link_remote_close(self, event):
        self._forget(event.link)
        event.link.close()

    _on_link_remote_detach = _on_link_remote_close

    def _on_link_flow(self, event):
        self._deliver()
        if event.link.is_sender and event.link.drain_mode:
            event.link.drained()

    def _on_delivery(self, event):
        if event.link.is_sender:
            self._on_outcome(event.delivery)
        elif event.delivery.readable and not event.delivery.partial:
            self._on_transfer(event.link, event.delivery)
        self._deliver()

    def _on_transfer(self, link, delivery):
        transfer = link.recv(delivery.pending)
        link.advance()
        link.flow(1)
        path = path_of(link.target)
        if is_control(path):
            settle(delivery, Delivery.ACCEPTED)
            self._answer(link.connection, path, decoded(transfer))
        elif refusal := self._refusal(path, transfer):
            settle(delivery, Delivery.REJECTED, refusal)
        else:
            self._namespace.send(path, unbatched(transfer))
            settle(delivery, Delivery.ACCEPTED)

    def _refusal(self, path, transfer):
        if path not in self._namespace.entities:
            return not_found(path)
        if len(transfer) > SIZE_LIMIT:
            return error("amqp:link:message-size-exceeded", "too large")
        if self._namespace.refuses_send():
            return error("com.microsoft:server-busy", "the namespace is being throttled")
        return None

    def _on_outcome(self, delivery):
        token, outcome = getattr(delivery, "token", None), delivery.remote_state
        if token is None or not outcome:
            return
        delivery.token = None
        if token not in self._namespace.locks:
            settle(delivery, Delivery.REJECTED, error(LOCK_LOST, "the lock expired"))
            return
        if outcome == Delivery.ACCEPTED:
            del self._namespace.locks[token]
        else:
            self._namespace.unlock(token, counted=outcome != Delivery.RELEASED)
        settle(delivery, outcome)  # The SDK waits to hear the same outcome back.

    def _forget(self, link):
        self._outgoing = [other for other in self._outgoing if other != link]
        self._namespace.lose_locks(lambda lock: lock.owner == link)

    def _deliver(self):
        for link in self._outgoing:
            entity = self._namespace.entities.get(path_of(link.source))
            while entity and entity.ready and link.credit > 0:
                token = self._namespace.lock_next(entity, link)
                emit(link, annotated(self._namespace.locks[token]), token).token = token

    def _answer(self, connection, path, request):
        status, body, details = 200, None, {}
        operation = request.properties["operation"]
        if operation == "com.microsoft:renew-lock":
            tokens = list(request.body["lock-tokens"].elements)
            if all(token in self._namespace.locks for token in tokens):
                times = [timestamp(self._namespace.renew(token) * 1000) for token in tokens]
                body = {"expirations": Array(UNDESCRIBED, Data.TIMESTAMP, *times)}
            else:
                status, details = 410, {"errorCondition": symbol(LOCK_LOST)}
        elif operation != "put-token":
            status = 501
        # Tokens and management spell these differently.
        details |= {"status-code": int32(status), "status-description": operation}
        details |= {"statusCode": int32(status), "statusDescription": operation}
        reply = Message(correlation_id=request.id, properties=details, body=body)
        for link in self._outgoing:
            if link.connection == connection and path_of(link.source) == path:
                emit(link, reply, uuid.uuid4()).settle()


def path_of(terminus):
    return urlparse(terminus.address or "").path.strip("/").lower()


def is_control(path):
    return path.endswith(("$cbs", "$management"))


def error(name, description):
    """The SDK waits for ever on a refusal that has no details."""
    return Condition(name, description, {symbol("com.microsoft:tracking-id"): "test"})


def not_found(path):
    return error("amqp:not-found", f"The messaging entity '{path}' could not be found.")


def settle(delivery, outcome, condition=None):
    delivery.local.condition = condition
    delivery.update(outcome)
    delivery.settle()


def emit(link, message, token):
    delivery = link.delivery(token.bytes_le)
    link.stream(message.encode())
    link.advance()
    return delivery


def annotated(lock):
    message = lock.stored.message
    message.durable = True  # Forces a header section, which carries the delivery count.
    message.delivery_count = lock.stored.deliveries
    message.annotations = {
        symbol("x-opt-sequence-number"): lock.stored.sequence,
        symbol("x-opt-enqueued-time"): timestamp(lock.stored.enqueued * 1000),
        symbol("x-opt-locked-until"): timestamp(lock.until * 1000),
    }
    return message


def decoded(encoded):
    message = Message()
    message.decode(encoded)
    if isinstance(message.body, memoryview):  # It points into memory that encoding reuses.
        message.body = bytes(message.body)
    return message


def unbatched(transfer):
    """Proton hides the transfer's message format, so a batch is recognised by its shape."""
    parts = list(data_sections(transfer))
    is_batch = parts and all(part.startswith(b"\x00\x53") for part in parts)
    return [decoded(part) for part in (parts if is_batch else [transfer])]


def data_sections(encoded):
    while encoded:
        data = Data()
        encoded = encoded[data.decode(encoded) :]
        data.rewind()
        data.next()
        section = data.get_object()
        if section.descriptor == DATA_SECTION:
            yield bytes(section.value)
