"""The stand-in's AMQP 1.0 side: sending, peek-lock receiving, settlement and lock renewal."""

import time
import uuid
from math import inf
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
from tests.support.servicebus.encoding import as_delivered, decoded, unbatched
from tests.support.servicebus.namespace import DETECTS_DUPLICATES

TICK_SECONDS = 0.05
PROPERTY_BYTES, ALL_PROPERTIES_BYTES = 32 * 1024, 64 * 1024
LOCK_LOST = "com.microsoft:message-lock-lost"


class Peer(Handler):
    def __init__(self, namespace, port, listening):
        self._namespace = namespace
        self._port = port
        self._listening = listening
        self._outgoing = []
        self._allowance = inf
        """How many more messages may be delivered before the next tick."""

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
        self._allowance = self._namespace.deliveries_a_tick or inf
        self._finish_settlements()
        self._deliver()
        event.container.schedule(TICK_SECONDS, self)

    def _on_connection_remote_open(self, event):
        event.connection.container = "test-peer"
        event.connection.open()

    def _on_connection_remote_close(self, event):
        self._on_transport_closed(event)
        event.connection.close()

    def _on_transport_closed(self, event):
        for link in [link for link, _ in self._outgoing if link.connection == event.connection]:
            self._forget(link)

    def _on_session_remote_open(self, event):
        event.session.open()

    def _on_session_remote_close(self, event):
        event.session.close()

    def _on_link_remote_open(self, event):
        link = event.link
        path = path_of(link.remote_source if link.is_sender else link.remote_target)
        if refusal := self._link_refusal(link, path):
            # AMQP refuses a link by attaching it to nothing, and then detaching it.
            link.source.type = link.target.type = Terminus.UNSPECIFIED
            link.open()
            link.condition = refusal
            link.close()
            return
        link.source.copy(link.remote_source)
        link.target.copy(link.remote_target)
        link.snd_settle_mode = link.remote_snd_settle_mode
        link.rcv_settle_mode = link.remote_rcv_settle_mode
        link.max_message_size = self._namespace.message_limit(path)
        link.properties = {
            symbol("com.microsoft:max-message-batch-size"): self._namespace.batch_limit
        }
        link.open()
        if link.is_sender:
            self._outgoing.append((link, path))
        else:
            link.flow(1000)

    def _link_refusal(self, link, path):
        if is_control(path):
            return None
        if not (entity := self._namespace.entities.get(path)):
            return not_found(path)
        if link.is_sender and (entity.has("RequiresSession") or entity.setting("ForwardTo")):
            return error("amqp:not-allowed", "it requires sessions, or forwards its messages")
        return None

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
            return
        messages, is_batch = unbatched(transfer)
        limit = self._namespace.batch_limit if is_batch else self._namespace.message_limit(path)
        if len(transfer) > limit:
            settle(
                delivery, Delivery.REJECTED, error("amqp:link:message-size-exceeded", "too large")
            )
        elif refusal := self._refusal(path, messages):
            settle(delivery, Delivery.REJECTED, refusal)
        else:
            self._namespace.send(path, messages)
            settle(delivery, Delivery.ACCEPTED)

    def _refusal(self, path, messages):
        if not (entity := self._namespace.entities.get(path)):
            return not_found(path)
        if any(has_oversized_properties(sent.message) for sent in messages):
            # Azure names no cause here, so this looks like an outage.
            return error("amqp:internal-error", "unable to process the request; please retry")
        if entity.has("RequiresSession"):
            return error("amqp:not-allowed", "the SessionId was not set on a message")
        partitions_by_id = entity.has("EnablePartitioning") and entity.has(DETECTS_DUPLICATES)
        if partitions_by_id and len({sent.message.id for sent in messages}) > 1:
            return error("amqp:not-allowed", "a batch cannot hold distinct MessageIds")
        if self._namespace.refuses_send():
            return error("com.microsoft:server-busy", "the namespace is being throttled")
        return None

    def _on_outcome(self, delivery):
        token = getattr(delivery, "token", None)
        if token is not None and delivery.remote_state:
            delivery.token = None
            self._namespace.settlements_under_way.append((time.monotonic(), delivery, token))
            self._finish_settlements()

    def _finish_settlements(self):
        under_way = self._namespace.settlements_under_way
        began_by = time.monotonic() - self._namespace.settlement_seconds
        while under_way and under_way[0][0] <= began_by:
            self._finish_settlement(*under_way.popleft()[1:])

    def _finish_settlement(self, delivery, token):
        outcome = delivery.remote_state
        if token not in self._namespace.locks:
            settle(delivery, Delivery.REJECTED, error(LOCK_LOST, "the lock expired"))
            return
        if outcome == Delivery.ACCEPTED:
            del self._namespace.locks[token]
        else:
            self._namespace.unlock(token, counted=outcome != Delivery.RELEASED)
            self._deliver()
        settle(delivery, outcome)  # The SDK waits to hear the same outcome back.

    def _forget(self, link):
        self._outgoing = [(other, path) for other, path in self._outgoing if other != link]
        self._namespace.lose_locks(lambda lock: lock.owner == link)

    def _deliver(self):
        for link, path in self._outgoing:
            entity = self._namespace.entities.get(path)
            while entity and entity.ready and link.credit > 0 and self._allowance:
                self._allowance -= 1
                token = self._namespace.lock_next(entity, link)
                emit(link, as_delivered(self._namespace.locks[token]), token).token = token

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
        for link, source in self._outgoing:
            if source == path and link.connection == connection:
                emit(link, reply.encode(), uuid.uuid4()).settle()


def path_of(terminus):
    return urlparse(terminus.address or "").path.strip("/").lower()


def is_control(path):
    return path.endswith(("$cbs", "$management"))


def error(name, description):
    """The SDK waits for ever on a refusal that has no details."""
    return Condition(name, description, {symbol("com.microsoft:tracking-id"): "test"})


def not_found(path):
    return error("amqp:not-found", f"The messaging entity '{path}' could not be found.")


def has_oversized_properties(message):
    sizes = [len(f"{name}{value}".encode()) for name, value in (message.properties or {}).items()]
    return max(sizes, default=0) > PROPERTY_BYTES or sum(sizes) > ALL_PROPERTIES_BYTES


def settle(delivery, outcome, condition=None):
    if condition:
        delivery.local.condition = condition
    delivery.update(outcome)
    delivery.settle()


def emit(link, encoded, token):
    delivery = link.delivery(token.bytes_le)
    link.stream(encoded)
    link.advance()
    return delivery
