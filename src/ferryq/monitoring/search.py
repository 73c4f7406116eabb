"""Finding a message when only its id is known."""

from collections.abc import Iterable
from typing import NamedTuple

from ferryq.app import App
from ferryq.model import jobs
from ferryq.model.jobs import JobStatus
from ferryq.model.letters import Letter, with_id
from ferryq.model.rows import reply_token
from ferryq.monitoring.present import queue_names
from ferryq.runtime.inspection import checked_id


class Match(NamedTuple):
    """A message that has the id that was searched for."""

    queue: str
    """The queue, subscription or topic that it was sent to."""
    status: JobStatus
    """Its state, progress and outcome."""
    letter: Letter | None
    """The message itself, or None if only its outcome is kept."""


def search(app: App, id: str, queues: Iterable[str] | None = None) -> list[Match]:
    """Find every message and kept outcome with this id, in these queues or all.

    Unfinished messages come first. One that only a broker holds cannot be found.
    """
    id, names = checked_id(id), queue_names(app) if queues is None else list(queues)
    tokens = {reply_token(name, id): name for name in names}
    with app.store.monitor() as monitor:
        rows = monitor.find(names, id)
    found = [
        Match(name, jobs.status_of_message(row, id), *with_id([row], id)) for name, row in rows
    ]
    kept = app.store.replies(list(tokens))
    outcomes = [Match(tokens[it.token], jobs.status_of_reply(it, id), None) for it in kept]
    # A stored message that has finished says all that its outcome would.
    stored = {(match.queue, match.status.state) for match in found}
    found += [match for match in outcomes if (match.queue, match.status.state) not in stored]
    return sorted(found, key=lambda match: (match.status.finished, match.status.state == "dead"))
