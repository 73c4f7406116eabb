import json
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec

import ferryq
from ferryq.brokers.consumer import Capacity
from ferryq.brokers.envelope import Envelope
from tests.support import databases
from tests.support.waiting import wait_until

EVERY_BROKER_LACKS = {
    "cancel",
    "find",
    "job status",
    "max_running",
    "max_running_per_tenant",
    "order_key",
    "peek",
    "priority_rules on a subscription",
    "rate_per_tenant",
    "reprioritize",
    "tenant",
}
LACKS = {"rabbitmq": EVERY_BROKER_LACKS, "servicebus": EVERY_BROKER_LACKS}


def envelope(body, **fields):
    defaults = {"token": uuid.uuid4().hex, "id": uuid.uuid4().hex, "sent_at": 1_700_000_000.25}
    is_json = not isinstance(body, bytes)
    encoded = msgspec.json.encode(body) if is_json else body
    return Envelope(body=encoded, is_json=is_json, **defaults | fields)


def envelopes(bodies):
    return [envelope(body) for body in bodies]


def bodies(deliveries):
    return [msgspec.json.decode(delivery.envelope.body) for delivery in deliveries]


ROOMY = Capacity(200, bytes=2**24)


class Inbox:
    """A consumer of one layout, with calls that wait."""

    def __init__(self, broker, layout, capacity=ROOMY):
        self.arrived = threading.Event()
        self.consumer = broker.consume(layout.entities(), self.arrived.set, capacity)
        self.entity = layout.entities()[0]
        self.close = self.consumer.close

    def wait_for(self, count, entity=None):
        wait_until(lambda: self.consumer.waiting(entity or self.entity) >= count)

    def take(self, count, entity=None):
        self.wait_for(count, entity)
        return self.consumer.take(entity or self.entity, count)

    def drain(self, count):
        """Take and complete that many, one by one as they come."""
        taken = []
        while len(taken) < count:
            taken += self.take(1)
            self.consumer.complete(taken[-1:])
        return taken


class PatientApp(ferryq.App):
    """After a send it waits for a relay that is late, as one may well be on a busy machine."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.around_send(wait_for_its_relay)

    @contextmanager
    def transaction(self, **options):
        with _awaiting_relays(), super().transaction(**options) as tx:
            yield tx


def wait_for_its_relay(send):
    with _awaiting_relays():
        yield


@contextmanager
def _awaiting_relays():
    earlier = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - earlier:
        # A worker's relay has that name too, but a class of its own.
        if thread.name == "ferryq relay" and type(thread) is threading.Thread and thread.is_alive():
            thread.join(60)


@dataclass
class Recollected:
    """Test files to collect again, under the fixtures of the module that holds this."""

    paths: list


class Shop:
    def __init__(self, app, database, name):
        self.app, self.sql = app, partial(databases.execute, database)
        self.orders = app.queue(name, retry_delay=0)
        app.provision()
        # No key: a doubled write must show, not be stopped.
        self.sql("create table sales (place serial, item text)")

    @staticmethod
    def record(message, tx):
        tx.execute("insert into sales (item) values (%s)", [json.dumps(message.body)])

    @property
    def sales(self):
        return [json.loads(item) for (item,) in self.sql("select item from sales order by place")]

    @property
    def rows(self):
        """How many messages are in the database: parked, or in the outbox."""
        return sum(
            self.sql(f"select count(*) from ferryq_{it}")[0][0] for it in ("messages", "outbox")
        )
