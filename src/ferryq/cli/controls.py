"""`ferryq pause` and `resume`."""

from typing import Annotated

import typer

from ferryq.cli.common import ExistingQueue
from ferryq.cli.terminal import say
from ferryq.model.priority import describe
from ferryq.queue import Queue

PriorityOption = Annotated[
    str | None,
    typer.Option(metavar="P", help="Only this band (low, normal or high), or this one level."),
]


def pause(queue: ExistingQueue, priority: PriorityOption = None) -> None:
    """Stop every worker from starting a queue's messages.

    Sends are still accepted, and handlers that are running finish.
    """
    queue.pause(priority)
    _show_pause(queue)


def resume(queue: ExistingQueue, priority: PriorityOption = None) -> None:
    """Let workers start a paused queue's messages again."""
    queue.resume(priority)
    _show_pause(queue)


def _show_pause(queue: Queue) -> None:
    paused = queue.app.store.declarations()[queue.name].paused
    say(f"{queue.name} is {f'paused for {describe(paused)}' if paused else 'not paused'}.")
