"""A topic: each send is copied to the subscriptions whose filters match."""

from collections.abc import Mapping
from typing import Any, Unpack

from ferryq import config, limits
from ferryq.destination import Destination
from ferryq.errors import ConfigError
from ferryq.queue import Queue, QueueOptions
from ferryq.storage import declarations, editing

Filter = str | Mapping[str, Any] | None


class Topic(Destination):
    def subscription(
        self, name: str, filter: Filter = None, **options: Unpack[QueueOptions]
    ) -> Queue:
        """A queue named `topic/name`. An omitted filter keeps the stored one, or matches all."""
        checked = config.checked({"filter": filter, **options}, config.SUBSCRIPTION)
        return self.app.declare(self._queue_name(name), checked | {"topic": self.name})

    def subscriptions(self) -> dict[str, Filter]:
        """Every stored subscription's filter, whichever process declared it."""
        return {
            name.removeprefix(f"{self.name}/"): declared.filter
            for name, declared in self.app.store.declarations().declared.items()
            if declared.topic == self.name
        }

    def unsubscribe(self, name: str) -> bool:
        """Remove a subscription and the messages that wait in it. False if there is none."""
        queue, store = self._queue_name(name), self.app.store
        if store.declarations()[queue].topic != self.name:
            return False
        store.forget(queue)
        with store.writing() as link:
            declarations.change(link, {queue: lambda _: None})
            editing.discard_all(link, queue)
        self.app.forget(queue)
        return True

    def remove(self) -> None:
        """Free the name for a queue, which inherits the topic's dead letters."""
        if names := self.subscriptions():
            raise ConfigError(
                f"{self.name!r} still has the subscription {next(iter(names))!r}; remove that first"
            )
        with self.app.store.writing() as link:
            declarations.change(link, {self.name: lambda _: None})
        self.app.forget(self.name)

    def _queue_name(self, name: str) -> str:
        name = limits.checked_name(name, "a subscription's name", ConfigError)
        return limits.checked_name(f"{self.name}/{name}", "topic/subscription", ConfigError)
