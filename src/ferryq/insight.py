"""How queues and workers are doing, across all processes. Everything here only reads."""

from ferryq.monitoring.charts import PriorityTimeline, Timeline, timeline
from ferryq.monitoring.present import backlog, overview, queue_names
from ferryq.monitoring.search import Match, search
from ferryq.monitoring.views import (
    Overview,
    PoolView,
    PriorityView,
    QueueView,
    Reason,
    Status,
    WorkerView,
)

__all__ = [
    "Match",
    "Overview",
    "PoolView",
    "PriorityTimeline",
    "PriorityView",
    "QueueView",
    "Reason",
    "Status",
    "Timeline",
    "WorkerView",
    "backlog",
    "overview",
    "queue_names",
    "search",
    "timeline",
]
