"""Django's ORM on a batch's transaction."""

import logging
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from ferryq.integrations.django.connections import tidied
from ferryq.storage.link import ended_by_user
from ferryq.worker.handlers import Around, ScopeMaker

log = logging.getLogger("ferryq")


class OrmScope(Around):
    """For one batch, this thread's Django connection is the batch's, inside an atomic block."""

    def __init__(self, inner: ScopeMaker | None, connection: Any) -> None:
        super().__init__(inner, connection)
        wrapper: Any = connections[DEFAULT_DB_ALIAS]
        state = {
            "connection": _as_django_expects(wrapper, connection),
            "autocommit": False,
            "in_atomic_block": True,
            "atomic_blocks": [transaction.atomic()],
            "savepoint_ids": [],
            "commit_on_exit": True,
            "needs_rollback": False,
            "closed_in_transaction": False,
            "errors_occurred": False,
            "health_check_enabled": False,
            "run_on_commit": [],
        }
        self._wrapper, self._own_state = wrapper, {name: getattr(wrapper, name) for name in state}
        self._callbacks: list[list[Any]] = []
        vars(wrapper).update(state)

    def flush(self) -> None:
        wrapper = self._wrapper
        super().flush()
        if wrapper.needs_rollback:
            raise ended_by_user("set_rollback(True) was called, or a database error was swallowed")
        if wrapper.run_on_commit:
            self._callbacks.append(wrapper.run_on_commit)
            wrapper.run_on_commit = []

    def close(self, committed: bool) -> None:
        vars(self._wrapper).update(self._own_state)
        super().close(committed)
        if committed and self._callbacks:
            with tidied():
                for callbacks in self._callbacks:
                    self._run(callbacks)

    def _run(self, callbacks: list[Any]) -> None:
        """One message's. Their failure must not cost the batch's other messages theirs."""
        self._wrapper.run_on_commit = callbacks
        try:
            self._wrapper.run_and_clear_commit_hooks()
        except Exception as error:
            log.error("an on_commit callback raised %s after its batch", type(error).__name__)


def _as_django_expects(wrapper: Any, connection: Any) -> Any:
    if wrapper.vendor == "sqlite":
        from ferryq.integrations.django.sqlite import SqliteView

        return SqliteView(connection)
    from ferryq.integrations.django.postgres import PostgresView

    return PostgresView(connection, wrapper)
