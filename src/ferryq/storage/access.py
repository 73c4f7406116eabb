"""What a store's verbs are carried out with. Only storage and the brokers see it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ferryq.storage.carrier import Carrier
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.database import Database
from ferryq.storage.declarations import Catalog, Declarations


class Access:
    """An app's database, its cached declarations, and its broker if it has one."""

    def __init__(self, database: Database, ambient: Callable[[], Any] = lambda: None) -> None:
        self.database, self.catalog = database, Catalog()
        self.carrier: Carrier | None = None
        self.ambient = ambient
        """Gives the driver's connection of a framework's open transaction, which verbs join."""

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Give the connection of the transaction that the caller is in, or else a pooled one."""
        joined = None if self.database.current() else self.ambient()
        with self.database.borrow(joined) if joined else self.database.connection() as connection:
            self.catalog.flush(connection)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Give the same connection, for a change that happens whole or not at all."""
        with self.reading() as connection, atomically(connection):
            yield connection

    def declarations(self) -> Declarations:
        """Give what all processes have declared."""
        with self.database.connection() as connection:
            return self.catalog.current(connection)
