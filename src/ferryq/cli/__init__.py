"""The `ferryq` command."""
