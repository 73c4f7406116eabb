"""A durable priority queue that handles many messages in one database transaction."""

from ferryq.app import App
from ferryq.errors import (
    CommitUnknown,
    ConfigError,
    FerryqError,
    InvalidMessage,
    Reject,
    RequestFailed,
    Retry,
    StorageError,
    TransactionError,
    Unavailable,
)
from ferryq.letters import Letter
from ferryq.message import Message
from ferryq.outgoing import Outgoing
from ferryq.queue import Queue
from ferryq.topic import Topic

__all__ = [
    "App",
    "CommitUnknown",
    "ConfigError",
    "FerryqError",
    "InvalidMessage",
    "Letter",
    "Message",
    "Outgoing",
    "Queue",
    "Reject",
    "RequestFailed",
    "Retry",
    "StorageError",
    "Topic",
    "TransactionError",
    "Unavailable",
]
