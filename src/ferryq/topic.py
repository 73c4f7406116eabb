"""A topic: each send is copied to the subscriptions whose filters match."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from ferryq.errors import ConfigError
from ferryq.model import limits, settings
from ferryq.model.settings import QueueOptions
from ferryq.queue import Queue
from ferryq.runtime.destination import Destination
from ferryq.runtime.inspection import Owner

Filter = str | Mapping[str, Any] | None


class Topic(Destination):
    """A destination that copies each message to the subscriptions whose filters match it."""

    def __init__(self, app: Owner, name: str, queue_named: Callable[[str], Queue]) -> None:
        super().__init__(app, name)
        self._queue_named = queue_named

    def subscription(
        self, name: str, filter: Filter = None, **options: Unpack[QueueOptions]
    ) -> Queue:
        """Return the queue `topic/name`, which gets a copy of each message that `filter` matches.

        A filter is a SQL condition, or a mapping of properties that must be equal. Leaving it out
        keeps the stored one, and a new subscription then takes every message.
        """
        checked = settings.checked({"filter": filter, **options}, settings.SUBSCRIPTION)
        queue = self._queue_name(name)
        self.app.runtime.declare_queue(queue, checked | {"topic": self.name})
        return self._queue_named(queue)

    def subscriptions(self) -> dict[str, Filter]:
        """Map each stored subscription's name to its filter, whichever process declared it."""
        return {
            name.removeprefix(f"{self.name}/"): declared.filter
            for name, declared in self.app.store.declarations().declared.items()
            if declared.topic == self.name
        }

    def unsubscribe(self, name: str) -> bool:
        """Remove a subscription and the messages that wait in it. Return whether it existed."""
        queue, store = self._queue_name(name), self.app.store
        if store.declarations()[queue].topic != self.name:
            return False
        store.queue(queue).unsubscribe()
        self.app.runtime.forget(queue)
        return True

    def remove(self) -> None:
        """Remove a topic without subscriptions. A queue of its name inherits its dead letters."""
        if names := self.subscriptions():
            raise ConfigError(
                f"{self.name!r} still has the subscription {next(iter(names))!r}; remove that first"
            )
        self._stored.undeclare()
        self.app.runtime.forget(self.name)

    def _queue_name(self, name: str) -> str:
        name = limits.checked_name(name, "a subscription's name", ConfigError)
        return limits.checked_name(f"{self.name}/{name}", "topic/subscription", ConfigError)
