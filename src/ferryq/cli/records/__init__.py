"""Reading the files that `ferryq send` takes: JSON Lines, JSON, CSV and TSV."""

from ferryq.cli.records.formats import read_records

__all__ = ["read_records"]
