"""Which messages a subscription or a priority rule selects: SQL and correlation filters."""

from ferryq.policy.filters.router import Filter, Router, check

__all__ = ["Filter", "Router", "check"]
