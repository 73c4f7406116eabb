"""How queues and workers are doing, across all processes. Everything here only reads."""

from ferryq.insight.charts import PriorityTimeline, Timeline, timeline
from ferryq.insight.present import Overview, PriorityView, QueueView, Status, overview, queue_names
from ferryq.insight.scaling import backlog
from ferryq.insight.workers import PoolView, WorkerView

__all__ = [
    "Overview",
    "PoolView",
    "PriorityTimeline",
    "PriorityView",
    "QueueView",
    "Status",
    "Timeline",
    "WorkerView",
    "backlog",
    "overview",
    "queue_names",
    "timeline",
]
