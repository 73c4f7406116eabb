"""Azure Functions, whose host receives Service Bus's messages and settles them.

The host completes an invocation's messages if it returns, and has them delivered again if not.
So `handle` returns only once each message has a receipt: beside its handler's writes, or beside a
copy that is parked in the database.
"""

import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ferryq import App, Queue
from ferryq.brokers import packing, parking
from ferryq.brokers.carrier import BrokerCarrier
from ferryq.brokers.consumer import Delivery
from ferryq.errors import ConfigError, needing_extra
from ferryq.integrations.azure_functions.host import Host
from ferryq.model.durations import Duration, seconds
from ferryq.runtime import planning
from ferryq.storage.database_store import DatabaseStore
from ferryq.storage.store import Store
from ferryq.worker.meter import Report
from ferryq.worker.plans import WorkerPlan
from ferryq.worker.worker import Worker

with needing_extra("azure-functions"):
    from azure.functions import ServiceBusMessage

    from ferryq.integrations.azure_functions import trigger

__all__ = ["handle", "handle_parked"]


def handle(
    queue: Queue,
    messages: ServiceBusMessage | Iterable[ServiceBusMessage],
    *,
    entity: str | None = None,
    time_limit: Duration = 30,
) -> Report:
    """Run a Service Bus trigger's messages through a queue's handlers, with any retries now due.

    Transacted handlers share a transaction, and skip what they have committed before. A message
    that fails is parked alone, so a handler's error never fails the invocation.

    Args:
        queue: The queue or subscription whose handlers to run.
        messages: The trigger's argument: one message, or a list of them.
        entity: The trigger's queue, or its `topic/subscription`. With it, the receipts of other
            producers' messages take far less room.
        time_limit: After this long no handler starts, and the messages that remain are parked.
    """
    plan = _plan_for(queue)
    listed = [messages] if isinstance(messages, ServiceBusMessage) else list(messages)
    by_kind = any(plan.queues[queue.name].handlers)
    host = _host_for(
        queue.app.store, trigger.deliveries(listed, queue.name, entity, by_kind=by_kind)
    )
    report = _drain(queue.app.store, plan, host, time_limit)
    if unsettled := host.unsettled():  # The queue is paused or limited, or time ran out.
        _park(queue, unsettled)
    return report


def handle_parked(app: App, *, time_limit: Duration = 30) -> Report:
    """Run all of an app's messages that are ready in the database. Call it from a timer trigger.

    These are retries, delayed sends and redriven dead letters. It also relays the outbox, and
    unlike `App.drain` it receives nothing from Service Bus.

    Args:
        app: The app whose handlers to run.
        time_limit: After this long no handler starts.
    """
    plan = planning.drain_plan(app.runtime, 1)
    return _drain(app.store, plan, _host_for(app.store, []), time_limit)


def _plan_for(queue: Queue) -> WorkerPlan:
    """Plan a drain of this queue alone, in the pools that serve it."""
    plan, name = planning.drain_plan(queue.app.runtime, 1), queue.name
    if name not in plan.queues:
        raise ConfigError(f"{name!r} has no handler: add one with its `transacted` or `handler`")
    pools = [
        replace(pool, priorities={name: pool.priorities[name]}, queue_weights=None)
        for pool in plan.pools
        if name in pool.priorities
    ]
    return replace(plan, queues={name: plan.queues[name]}, pools=pools)


def _host_for(store: Store, deliveries: list[Delivery]) -> Host:
    carrier = store.carrier
    return Host(deliveries, carrier.broker if isinstance(carrier, BrokerCarrier) else None)


def _drain(own: Store, plan: WorkerPlan, host: Host, time_limit: Duration) -> Report:
    own.declarations()  # This stores what the app has declared, which the worker then reads.
    worker = Worker(plan, DatabaseStore(own.database, partial(BrokerCarrier, broker=host)))
    deadline = threading.Timer(seconds(time_limit, "time_limit"), worker.stop)
    deadline.start()
    try:
        return worker.run_within_program()
    finally:
        deadline.cancel()


def _park(queue: Queue, deliveries: list[Delivery]) -> None:
    store, name = queue.app.store, queue.name
    declarations = store.declarations()
    rows = [packing.row_of(declarations, name, each.envelope) for each in deliveries]
    with store.database.transaction() as connection:
        parking.park(connection, name, rows, declarations[name].receipt_window)
