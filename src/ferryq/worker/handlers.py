"""A registered handler, and a framework's view of its transaction."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from ferryq.bodies import Decode
from ferryq.policy.batching import Rules


class Form(Enum):
    TRANSACTED = auto()
    TRANSACTED_MANY = auto()
    PLAIN = auto()
    ASYNC = auto()


class Scope(Protocol):
    """A framework's view of one batch's transaction, such as an ORM session."""

    @property
    def tx(self) -> Any:
        """Read once for each call of a handler, and so free to be a new one each time."""

    def flush(self) -> None:
        """After each call of a handler, so that a failure is charged to the right message."""

    def close(self, committed: bool) -> None:
        """After the transaction has ended, on the thread that ran it."""


ScopeMaker = Callable[[Any], Scope]
"""Given the driver's connection at a batch's start."""


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[..., Any]
    form: Form
    decode: Decode
    timeout: float | None = None
    rules: Rules | None = None
    """Set for a transacted handler, and only then."""
    scope: ScopeMaker | None = None


class Around:
    """A scope that adds to the handler's own, if it has one."""

    def __init__(self, inner: ScopeMaker | None, connection: Any) -> None:
        self._inner = inner(connection) if inner else None
        self._connection = connection

    @property
    def tx(self) -> Any:
        return self._inner.tx if self._inner else self._connection

    def flush(self) -> None:
        if self._inner:
            self._inner.flush()

    def close(self, committed: bool) -> None:
        if self._inner:
            self._inner.close(committed)
