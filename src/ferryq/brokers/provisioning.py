"""Bringing a broker's entities in line with the declarations, and storing how far that has come."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ferryq.brokers import declared
from ferryq.brokers.base import Broker
from ferryq.brokers.errors import NotProvisioned
from ferryq.brokers.layout import Entity, QueueLayout, TopicLayout
from ferryq.errors import ConfigError
from ferryq.storage import declarations as stored
from ferryq.storage.access import Access
from ferryq.storage.declarations import Declarations


def provision(access: Access, broker: Broker, names: Collection[str]) -> list[QueueLayout]:
    """Create the entities of these queues and topics, or bring them up to date."""
    declarations = access.declarations()
    owners = {declarations[name].topic or name for name in filter(declared.is_carried, names)}
    layouts = [declared.layout_of(declarations, name) for name in sorted(owners)]
    broker.check(layouts)
    marks = {name: declared.fingerprint(declarations, name) for name in owners}
    for layout in layouts:
        if isinstance(layout, TopicLayout):
            marks |= _provision_topic(access, broker, declarations, layout)
        else:
            broker.provision([layout])
    _mark(access, marks)
    return layouts


def _provision_topic(
    access: Access, broker: Broker, declarations: Declarations, topic: TopicLayout
) -> dict[str, str]:
    """Provision a topic, and give what to store as `provisioned` for each subscription."""
    subscriptions = declared.subscriptions_of(declarations, topic.name)
    before, entities = declared.provisioned_entities(declarations, subscriptions), topic.entities()
    kept = {entity.name.lower() for entity in entities}
    # An entity that nobody reads any more would collect copies.
    retired = [entity for entity in before if entity.name.lower() not in kept]
    _refuse_to_strand(broker, topic, retired)
    if not declared.is_provisioned(declarations, topic.name):
        # If this stops half-way, the rules are neither old nor new, and any entity may exist.
        _mark(access, {topic.name: ""} | _levels([*before, *entities]))
    broker.provision([topic])
    _refuse_to_strand(broker, topic, retired)  # Other producers were sending meanwhile.
    broker.unsubscribe(retired)
    return _levels(entities)


def _refuse_to_strand(broker: Broker, topic: TopicLayout, retired: list[Entity]) -> None:
    for entity in retired:
        with suppress(NotProvisioned):
            if waiting := broker.entity_depth(entity):
                raise ConfigError(
                    f"{entity.name!r} still holds {waiting:,} of its messages, and would no longer "
                    f"be read: give {topic.name!r} its former levels and filters, handle those "
                    "messages, and then make the change"
                )


def unsubscribe(access: Access, broker: Broker, subscription: str) -> None:
    """Remove every entity that a subscription has had, with its messages."""
    declarations = access.declarations()
    layout = declared.own_layout(declarations, subscription)
    entities = {*layout.entities(), *declared.provisioned_entities(declarations, [subscription])}
    broker.unsubscribe([*entities, *broker.return_routes(entities)])
    if declared.is_provisioned(declarations, layout.name):
        rest = {name: it for name, it in declarations.declared.items() if name != subscription}
        _mark(access, {layout.name: declared.fingerprint(Declarations(0, rest), layout.name)})


def _levels(entities: list[Entity]) -> dict[str, str]:
    levels = defaultdict(list)
    for queue, level in dict.fromkeys(entities):
        levels[queue].append(level)
    return {queue: " ".join(names) for queue, names in levels.items()}


def _mark(access: Access, marks: dict[str, str]) -> None:
    with access.reading() as connection:
        stored.change(
            connection, {name: partial(replace, provisioned=it) for name, it in marks.items()}
        )
