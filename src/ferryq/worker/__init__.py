"""Carries out the decisions of `policy`, with threads, transactions and time."""
