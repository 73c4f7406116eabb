"""SQLAlchemy 2. Ferryq finds this by the class of a `tx`, so users need not import it."""

from ferryq.errors import needing_extra

with needing_extra("sqlalchemy"):
    import sqlalchemy  # noqa: F401

from ferryq.integrations.sqlalchemy.handling import scope_for
from ferryq.integrations.sqlalchemy.sending import join, unwrap

__all__ = ["join", "scope_for", "unwrap"]
