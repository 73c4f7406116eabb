"""SQLAlchemy 2. Ferryq finds this by the class of a `tx`, so users need not import it."""

from ferryq import hooks

try:
    import sqlalchemy  # noqa: F401
except ImportError:
    raise hooks.missing("sqlalchemy") from None

from ferryq.integrations.sqlalchemy.handling import scope_for
from ferryq.integrations.sqlalchemy.sending import join, unwrap

__all__ = ["join", "scope_for", "unwrap"]
