"""Sends that are put off until the end of an `async with` block, to be committed together.

No transaction is open meanwhile, so the block holds no lock and no connection while it awaits.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ferryq.errors import TransactionError
from ferryq.model.ids import MessageId
from ferryq.model.rows import Draft
from ferryq.runtime.runtime import Defer, Runtime

_innermost: "ContextVar[Block | None]" = ContextVar("ferryq_deferring", default=None)


class Block:
    """From its making until `close`, it collects the sends of the calling code."""

    def __init__(self, runtime: Runtime) -> None:
        self.sends: list[Callable[[], Any]] = []
        self._runtime, self._outer, self._is_open = runtime, _innermost.get(), True
        self._transaction = runtime.store.database.current_transaction()
        _innermost.set(self)

    def close(self) -> None:
        """Stop collecting, also from any task that was started in the block and outlives it."""
        self._is_open = False
        _innermost.set(self._outer)

    @staticmethod
    def around(runtime: Runtime) -> "Block | None":
        """Find the block that collects this app's sends, unless a transaction has begun in it."""
        block = _innermost.get()
        while block and not (block._is_open and block._runtime is runtime):
            block = block._outer
        if block and block._transaction is runtime.store.database.current_transaction():
            return block
        return None


def deferral(runtime: Runtime) -> Defer | None:
    """Return a function that puts off a send without `tx`, or None to send it now."""
    block = Block.around(runtime)
    return block.sends.append if block else runtime.deferral()


class DeferredId(MessageId):
    """The id of a send that is put off, which may yet prove to be a repeat."""

    written: str | None = None

    @property
    def duplicate(self) -> bool:
        if self.written is None:
            raise TransactionError(
                f"the send of {self!r} is put off until its block commits; "
                "read .duplicate after the block"
            )
        return isinstance(self.written, MessageId) and self.written.duplicate


def put_off(defer: Defer, draft: Draft, write: Callable[[], str]) -> str:
    """Have a draft written later, and give its id now."""
    if not draft.given_id:
        draft.id = draft.id or os.urandom(16).hex()
        defer(write)
        return draft.id
    id = DeferredId(draft.id)
    defer(lambda: setattr(id, "written", write()))
    return id
