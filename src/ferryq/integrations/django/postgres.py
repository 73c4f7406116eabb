"""A batch's PostgreSQL connection, with the cursors and adapters that Django gives its own.

They are kept apart from the connection, so `tx` still behaves as it does without Django.
"""

from types import SimpleNamespace
from typing import Any

import psycopg
from django.apps import apps
from psycopg.adapt import AdaptersMap

LIBPQ_OPTIONS = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}


class PostgresView:
    cursor = psycopg.Connection.cursor

    def __init__(self, connection: psycopg.Connection[Any], wrapper: Any) -> None:
        self._connection = connection
        params = wrapper.get_connection_params()
        self.adapters = AdaptersMap(params["context"])
        self.cursor_factory = params["cursor_factory"]
        self.connection = self
        # Named here because every statement uses them, and __getattr__ is slow.
        self.pgconn, self.lock, self.wait = connection.pgconn, connection.lock, connection.wait
        zone = wrapper.timezone_name
        if zone and zone != connection.info.parameter_status("TimeZone"):
            connection.execute("select set_config('TimeZone', %s, true)", [zone])
        if apps.is_installed("django.contrib.postgres"):
            from django.contrib.postgres.signals import register_type_handlers

            opened: Any = SimpleNamespace(vendor="postgresql", alias=wrapper.alias, connection=self)
            register_type_handlers(opened)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)
