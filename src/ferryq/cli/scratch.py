"""Queues that a command makes for itself, and removes however it ends."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from ferryq.app import App
from ferryq.model.settings import QueueOptions
from ferryq.queue import Queue


def unique_name(purpose: str) -> str:
    return f"ferryq_{purpose}_{os.urandom(4).hex()}"


def hide_failed_messages() -> None:
    """Log only errors that are not about a message, for a command that reports those itself."""
    log = logging.getLogger("ferryq")
    log.setLevel(logging.ERROR)
    log.addFilter(lambda record: not hasattr(record, "queue"))


def clean_up_on_sigterm() -> None:
    """Treat SIGTERM as Ctrl-C, which unwinds the stack."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def scratch_queue(app: App, name: str, **options: Unpack[QueueOptions]) -> Iterator[Queue]:
    try:
        yield app.queue(name, **options)
    finally:
        with uninterrupted():
            app.runtime.forget(name)
            app.store.queue(name).erase()


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """A signal takes effect once the block has ended. The block can see those that wait."""
    arrived: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])
