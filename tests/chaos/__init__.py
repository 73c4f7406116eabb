"""A ledger, run by processes that keep being killed, and then audited."""
