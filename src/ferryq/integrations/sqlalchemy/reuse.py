"""Reusing a session, since making one for each call adds a seventh to a message's time.

No handler can tell: a session serves again only if it is unchanged and nothing else refers to it.
"""

import threading
from collections.abc import Callable
from operator import attrgetter
from sys import getrefcount
from typing import Any

from sqlalchemy.orm import SessionEvents

OWN_LISTENERS = 2
EVENTS = [name for name in vars(SessionEvents) if not name.startswith(("_", "dispatch"))]
_listeners = attrgetter(*EVENTS)


class Spares(threading.local):
    """Each thread's last session, with a record of what it was like when it was new."""

    _session: Any = None

    def take(self, make: Callable[[], Any]) -> Any:
        """Give the last session if it is as good as new, and otherwise a new one."""
        if not (
            self._session is not None
            and self._attributes() == self._attributes_when_new
            and self._references() == self._references_when_new
        ):
            self._session = make()
            self._attributes_when_new: object = self._attributes()
            self._references_when_new: object = self._references()
        return self._session

    def recycle(self) -> bool:
        """Empty the flushed session. Return False if a user's listener needs it to be closed."""
        session = self._session
        if sum(map(len, _listeners(session.dispatch))) > OWN_LISTENERS:
            return False
        session.expunge_all()
        transaction = session.get_transaction()
        transaction._take_snapshot()  # A later rollback must leave this call's objects alone.
        transaction._connections.clear()  # The next call may ask for execution options.
        return True

    def _attributes(self) -> object:
        """Copy all that would show a handler's change, but for two that every call makes."""
        session = self._session
        return vars(session) | {"identity_map": None, "ended": None}, vars(session.bind).copy()

    def _references(self) -> object:
        """Count what refers to each part that can write. A handler that keeps one adds to it."""
        session = self._session
        connection = session.bind
        parts = session, session.get_transaction(), connection, connection.checkout
        return list(map(getrefcount, parts))
