"""`ferryq peek`, `find`, `job` and `cancel`: messages that wait, and those that have an id."""

from typing import Annotated

import typer

from ferryq.cli.commands import Depends
from ferryq.cli.common import ExistingApp, ExistingQueue, JsonOption, QueueArgument, existing_queue
from ferryq.cli.letters import LimitOption, as_data, print_letter, print_letters
from ferryq.cli.terminal import print_json, say
from ferryq.errors import FerryqError, UnknownJob
from ferryq.insight import search
from ferryq.job import Job


def peek(
    queue: ExistingQueue,
    state: Annotated[
        str,
        typer.Option("--state", metavar="STATE", help="ready, delayed, blocked, running or dead."),
    ] = "ready",
    limit: LimitOption = 20,
    as_json: JsonOption = False,
) -> None:
    """Show a queue's next messages, without claiming them."""
    letters = queue.peek(limit, state=state)
    if as_json:
        print_json([*map(as_data, letters)])
    elif letters:
        print_letters(letters)
    else:
        say(f"{queue.name} has no {state} messages.")


def find(
    app: ExistingApp,
    id: Annotated[str, typer.Argument(metavar="ID", help="A message's whole id.")],
    as_json: JsonOption = False,
) -> None:
    """Show every message and kept result with an id, in whichever queue and state."""
    matches = search(app, id)
    if as_json:
        print_json([{"queue": it.queue} | as_data(it.letter or it.status) for it in matches])
        return
    for match in matches:
        if not match.letter:
            say(f"{'queue':<11} {match.queue}")
        print_letter(match.letter or match.status)
        say("")
    if not matches:
        say("No message in the database has that id.")


def _existing_job(
    app: ExistingApp,
    queue: QueueArgument,
    id: Annotated[str, typer.Argument(metavar="ID", help="The id that its send returned.")],
) -> Job:
    if found := app.queue(queue).job(id):
        return found
    existing_queue(app, queue)
    raise UnknownJob(
        f"{queue!r} has no job {id!r}; check the id, or set keep_results to keep finished ones"
    )


ExistingJob = Annotated[Job, Depends(_existing_job)]


def job(job: ExistingJob, as_json: JsonOption = False) -> None:
    """Show a job's state, progress, and result or error."""
    if as_json:
        print_json(as_data(job.status()))
    else:
        print_letter(job.status())


def cancel(job: ExistingJob) -> None:
    """Cancel a job, whether it is waiting or running."""
    if not job.cancel():
        raise FerryqError(f"{job.id!r} cannot be cancelled, as it is already {job.status().state}")
    say(f"Cancelled {job.id}.")
