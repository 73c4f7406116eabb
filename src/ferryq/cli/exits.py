"""Ending a process in which a handler that was given up may still be at work."""

import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ferryq.worker import slots

PATIENCE = 2.0


def leave(status: int, last_act: Callable[[], None] = lambda: None) -> NoReturn:
    def cut_short() -> None:
        last_act()
        os._exit(status)

    if slots.left_behind.is_set():
        # Python waits for the threads of every executor, such as that of `asyncio.to_thread`.
        timer = threading.Timer(PATIENCE, cut_short)
        timer.daemon = True
        timer.start()
    sys.exit(status)
