"""What the workers of one process share, and a forked child makes anew for itself."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Give a function that returns the one object that `make` has made for the calling process."""
    made: dict[int, T] = {}
    return lambda: made.get(os.getpid()) or made.setdefault(os.getpid(), make())


class SharedContext(Generic[T]):
    """A context that its first user enters, and its last user leaves."""

    def __init__(self, context: Callable[[], AbstractContextManager[T]]) -> None:
        self._context, self._entered = context, ExitStack()
        self._users, self._lock = 0, threading.Lock()

    @contextmanager
    def use(self) -> Iterator[T]:
        with self._lock:
            if not self._users:
                self._value = self._entered.enter_context(self._context())
            self._users += 1
        try:
            yield self._value
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._entered.close()
