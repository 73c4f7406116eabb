"""The `ferryq` command."""

from ferryq.cli.main import main

__all__ = ["main"]
