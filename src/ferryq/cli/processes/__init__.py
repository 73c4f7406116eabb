"""Several worker processes under one supervisor."""

from ferryq.cli.processes.supervisor import Supervisor

__all__ = ["Supervisor"]
