"""Ferryq's statements on a caller's connection whose driver is not psycopg 3."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from ferryq.storage.postgres.connection import BorrowedConnection
from ferryq.storage.postgres.errors import unencodable
from ferryq.storage.postgres.values import Result


class ForeignDriver(ABC):
    """What a send needs of another driver. Statements have placeholders such as `%(name)s`."""

    connection: object
    """The driver's own object, which is the same for as long as its session lasts."""
    errors: tuple[type[Exception], ...]

    @property
    @abstractmethod
    def closed(self) -> bool:
        """Whether the connection has ended."""

    @property
    @abstractmethod
    def in_transaction(self) -> bool:
        """Whether a statement would now be part of a larger transaction."""

    @abstractmethod
    def fetch(self, sql: str, params: Mapping[str, Any]) -> list[Any]:
        """Run a statement, and give its rows as tuples."""

    @abstractmethod
    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        """Run a statement once for each set of parameters, in few round trips."""

    @abstractmethod
    def sqlstate(self, error: Any) -> str | None:
        """Give the server's code for one of `errors`."""


class ForeignConnection(BorrowedConnection):
    """A borrowed connection that serves only sends, which need no count of changed rows."""

    can_copy = False
    driver: Any

    @property
    def in_transaction(self) -> bool:
        return bool(self.driver.in_transaction)

    def _bound(self, params: dict[str, Any]) -> dict[str, Any]:
        return params  # asyncpg takes no text for an array.

    def execute(
        self, sql: str, params: Mapping[str, Any], *, hot: bool = False, later: bool = False
    ) -> Result:
        with self._explaining():
            rows = self.driver.fetch(sql, params)
        return Result(rows, len(rows))

    def execute_many(self, sql: str, params: Sequence[Mapping[str, Any]]) -> None:
        with self._explaining():
            self.driver.execute_many(sql, params)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UnicodeEncodeError as error:
            raise unencodable(error) from None
        except self.driver.errors as error:
            equivalent = psycopg.Error
            with suppress(KeyError):
                equivalent = psycopg.errors.lookup(self.driver.sqlstate(error) or "")
            raise self.explain(equivalent(str(error).partition("\n")[0])) from error
