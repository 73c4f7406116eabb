"""From an `on_dead` function to a handler of the reports of a queue's dead letters."""

from collections.abc import Callable
from typing import Any

from ferryq.errors import ConfigError
from ferryq.message import Message
from ferryq.model.letters import letters
from ferryq.runtime.annotations import accepts, is_async, is_generator, name_of
from ferryq.storage import dead_reports


def handler_for(hook: Callable[..., Any]) -> Callable[[Message[bytes]], Any]:
    """Make a handler that calls `hook` with a report's letter, or with each one of a session."""
    if is_generator(hook) or not accepts(hook, "letter"):
        raise ConfigError(f"{name_of(hook)} must take (letter), and have no `yield`")

    def on_dead(report: Message[bytes]) -> None:
        for letter in letters(dead_reports.unpacked(report.body)):
            hook(letter)

    async def on_dead_async(report: Message[bytes]) -> None:
        for letter in letters(dead_reports.unpacked(report.body)):
            await hook(letter)

    return on_dead_async if is_async(hook) else on_dead
