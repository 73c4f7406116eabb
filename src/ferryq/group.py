"""A group: messages that are counted together, so that others can be sent to follow them."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from ferryq.errors import TransactionError
from ferryq.model.groups import GroupCounts, NamedGroup
from ferryq.runtime import sending
from ferryq.runtime.deferred import Block
from ferryq.runtime.runtime import Runtime


class Group(NamedGroup):
    """Messages that are counted together. Get one from `App.group`.

    Send its members with `group=`, and what must wait for all of them with `after=`. The sends in
    its `with` block commit together, so the group cannot finish while it is only partly sent.
    An `async with` block collects its sends, and commits them at its end, off the event loop.
    """

    def __init__(self, runtime: Runtime, id: str) -> None:
        self.id = id
        """The id by which any process can find the group, with `app.group(id)`."""
        self._runtime = runtime
        self._blocks: list[ExitStack] = []

    def __repr__(self) -> str:
        return f"Group({self.id!r})"

    def __enter__(self) -> Self:
        if Block.around(self._runtime):
            raise TransactionError(
                "this group would commit before the `async with` block around it; "
                "use `async with` for both"
            )
        if self._runtime.deferral():
            raise TransactionError(
                "a group's sends cannot commit together inside a transaction on another database; "
                "send the group after that commits, as from transaction.on_commit()"
            )
        block = ExitStack()
        block.enter_context(self._runtime.store.together())
        self._blocks.append(block)
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)

    async def __aenter__(self) -> Self:
        Block(self._runtime)
        return self

    async def __aexit__(self, failed: type[BaseException] | None, *_: object) -> None:
        block = Block.around(self._runtime)
        assert block
        block.close()
        if failed:
            return
        if outer := Block.around(self._runtime):
            outer.sends += block.sends
        elif block.sends:
            await sending.off_loop(self._runtime, partial(self._commit, block))

    def _commit(self, block: Block) -> None:
        with Group(self._runtime, self.id):  # Other tasks may be committing to this one.
            for send in block.sends:
                send()

    def counts(self) -> GroupCounts:
        """Count the members that are pending, done, dead and cancelled.

        All are zero for an unknown group, and from a week after a group has finished.
        """
        with self._runtime.store.monitor() as monitor:
            return monitor.group_counts(self.id)

    async def acounts(self) -> GroupCounts:
        """Count as `counts` does, without blocking the event loop."""
        return await sending.off_loop(self._runtime, self.counts)
