"""An operator's verbs on one queue or topic."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from ferryq.errors import ConfigError
from ferryq.model.rows import Reply, Stored
from ferryq.model.schedules import StoredSchedule, Tick
from ferryq.model.states import State
from ferryq.policy.ticks import Recurrence
from ferryq.storage import browsing, editing, lookup, schedules, sender
from ferryq.storage.access import Access
from ferryq.storage.connection import Connection
from ferryq.storage.dead_letters import DeadLetters
from ferryq.storage.declarations import apart_from, change
from ferryq.storage.notifications import Notification

T = TypeVar("T")


class StoredQueue:
    """One queue or topic. Each verb joins the transaction that its caller is in."""

    def __init__(self, access: Access, name: str) -> None:
        self._access, self._name = access, name
        self._database, self._catalog = access.database, access.catalog
        self.dead_letters = DeadLetters(access.reading, access.catalog, name)

    # Messages

    def browse(self, state: State, limit: int | None) -> Iterator[Stored]:
        """Give the rows in one state, without claiming them."""
        if state in (State.READY, State.RUNNING):
            self._require("peek")
        with self._access.reading() as connection:
            yield from browsing.listed(connection, self._name, state, limit)

    def find(self, id: str) -> list[Stored]:
        """Give the rows that hold a message with this id."""
        with self._access.reading() as connection:
            if not (found := lookup.messages(connection, self._name, id)):
                self._require("find")
        return found

    def job(self, id: str) -> Stored | Reply | None:
        """Give the latest message that was sent with this id, or its outcome."""
        with self._access.reading() as connection:
            queues = self._catalog.current(connection).holders(self._name)
            if not (found := lookup.job(connection, self._name, queues, id)):
                self._require("job status")
        return found

    def cancel(self, id: str, *, running: bool = False) -> bool:
        """Cancel a waiting message, or also a `running` one, and free its id. Tell if found."""
        self._require("cancel")
        if running and self._database.single_writer:
            self._ask_batch_to_make_way(id)
        with self._access.writing() as connection:
            name = self._name
            queues = self._catalog.current(connection).holders(name) if running else [name]
            return any(editing.cancel(connection, it, id, running=running) for it in queues)

    def _ask_batch_to_make_way(self, id: str) -> None:
        """A batch holds the only write lock until it commits, which is too late to cancel it."""
        found = None if self._database.current() else self.job(id)
        if isinstance(found, Stored) and found.state is State.RUNNING:
            self._database.notify(Notification("cancelling", str(found.row.seq)))

    def reprioritize(self, id: str, priority: int) -> bool:
        """Change a waiting message's priority. Tell whether there was one."""
        self._require("reprioritize")
        with self._access.writing() as connection:
            return editing.reprioritize(connection, self._name, id, priority)

    def _require(self, feature: str) -> None:
        if carrier := self._access.carrier:
            carrier.require(feature)

    # Schedules

    def schedule(self, name: str, times: Recurrence, tz: str, tick: Tick, tx: Any) -> None:
        """Store a schedule, in the transaction that a send with this `tx` would join."""

        def write(connection: Connection) -> None:
            self._catalog.flush(connection)
            stored = StoredSchedule(name, times.text, tz, tick, times.after(self._database.now()))
            schedules.store(connection, self._name, stored)

        self._write_as_a_send(tx, write)

    def unschedule(self, name: str, tx: Any) -> bool:
        """Remove a schedule, and tell whether there was one."""
        return self._write_as_a_send(tx, partial(schedules.remove, queue=self._name, name=name))

    def schedules(self) -> list[StoredSchedule]:
        """Give the schedules, by name."""
        with self._access.reading() as connection:
            return schedules.listed(connection, self._name)

    def _write_as_a_send(self, tx: Any, write: Callable[[Connection], T]) -> T:
        def whole(connection: Connection) -> T:
            with sender.indivisibly(connection):
                return write(connection)

        return sender.in_transaction(self._access, tx, whole)

    # Pausing

    def pause(self, priorities: frozenset[int]) -> None:
        """Keep workers from starting these priorities, even if the calling handler then fails."""
        with self._access.reading() as connection:
            is_topic = self._catalog.current(connection)[self._name].is_topic
        if is_topic:
            raise ConfigError(
                f"{self._name!r} is a topic, and no worker serves it; pause one of its "
                f"subscriptions, as {self._name}/NAME"
            )
        self._change_pause(lambda paused: paused | priorities)

    def resume(self, priorities: frozenset[int]) -> None:
        """End a pause of these priorities, even if the calling handler then fails."""
        self._change_pause(lambda paused: paused - priorities)

    def _change_pause(self, rewrite: Callable[[frozenset[int]], frozenset[int]]) -> None:
        changes = {self._name: lambda declared: replace(declared, paused=rewrite(declared.paused))}

        def repeat_if_undone(committed: bool) -> None:
            if not committed:
                with self._database.connection() as fresh:
                    change(fresh, changes)

        with self._access.reading() as connection:
            if connection.database.worker is None:
                change(connection, changes)
                return
            # A handler that pauses its queue usually goes on to fail, and its batch rolls back.
            with apart_from(connection) as own:
                change(own, changes)
            if own is connection:
                connection.callbacks.append(repeat_if_undone)

    # Removing

    def unsubscribe(self) -> None:
        """Remove a subscription, and the messages that wait in it."""
        if carrier := self._access.carrier:
            carrier.unsubscribe(self._name)
        self._remove(editing.discard_all)

    def erase(self) -> None:
        """Leave no trace of a scratch queue."""
        self._remove(editing.erase)

    def undeclare(self) -> None:
        """Free the name, and leave the messages."""
        self._remove(lambda *_: None)

    def _remove(self, remove_messages: Callable[[Connection, str], object]) -> None:
        with self._access.writing() as connection:
            self._catalog.withdraw(self._name)
            change(connection, {self._name: lambda _: None})
            remove_messages(connection, self._name)
