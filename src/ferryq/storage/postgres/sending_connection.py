"""The connection on which a send that joins no transaction is written."""

from typing import Any

from ferryq.storage.postgres.pooled import PooledConnection


class SendingConnection(PooledConnection):
    """A pooled connection on which no user code runs."""

    def start(self, name: str, /, **params: Any) -> None:
        """Have the server start on a statement of the open transaction, and go on meanwhile.

        The one before is waited for, which bounds memory. The last is answered with the commit.
        """
        session = self.session
        with self._explaining():
            statement = session.values.bind(self._comment, self._named(name), params)
            self._sync()
            session.pipeline.send(statement, session.prepared)
            self.driver.pgconn.flush()
