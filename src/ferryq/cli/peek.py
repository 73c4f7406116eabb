"""`ferryq peek`: a look at waiting messages."""

from typing import Annotated

import typer

from ferryq.cli.common import (
    BrokerOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    QueueArgument,
    existing_queue,
    open_app,
)
from ferryq.cli.letters import LimitOption, as_data, print_letters
from ferryq.cli.terminal import print_json, say


def peek(
    queue: QueueArgument,
    state: Annotated[
        str,
        typer.Option("--state", metavar="STATE", help="ready, delayed, blocked, running or dead."),
    ] = "ready",
    limit: LimitOption = 20,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a queue's next messages, without claiming them."""
    letters = existing_queue(open_app(database, config, broker), queue).peek(limit, state=state)
    if as_json:
        print_json([*map(as_data, letters)])
    elif letters:
        print_letters(letters)
    else:
        say(f"{queue} has no {state} messages.")
