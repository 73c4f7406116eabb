"""A message as a job: its state while it is stored, and its outcome afterwards."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, cast

import msgspec

from ferryq.model import bodies
from ferryq.model.letters import letters
from ferryq.model.rows import FAILED_REPLY, RAW_REPLY, Extras, Reply, Row, Stored, reply_token
from ferryq.model.states import State

REQUEST_KEPT_FOR = 3600.0
TASK_KEPT_FOR = 24 * 3600.0
CANCELLED = "the job was cancelled"
_NO_PROGRESS = msgspec.Raw(b"null")

Ending = Literal["done", "dead", "cancelled"]
JobState = Literal["ready", "delayed", "blocked", "running"] | Ending


@dataclass(frozen=True)
class JobStatus:
    """How a job stood at one moment."""

    id: str
    """The id of its message."""
    state: JobState
    """One of ready, delayed, blocked, running, done, dead and cancelled."""
    kind: str | None = None
    """The name of its task, or the kind that chooses its handler."""
    priority: int = 0
    """Its priority, from -100 to 100."""
    attempt: int = 0
    """How many attempts it has used, counting one that is running."""
    progress: Any = None
    """The state that its handler last gave to `checkpoint`."""
    error: str | None = None
    """Why it last failed, or why it has no result."""
    traceback: str | None = field(default=None, repr=False)
    """The traceback of its last failure, for as long as its message is stored."""
    body: Any = field(default=None, repr=False)
    """Its body or its task's arguments, for as long as its message is stored."""
    result: Any = field(default=None, repr=False)
    """What its handler returned, in JSON's plain types or as bytes, once it is done."""
    sent_at: datetime | None = None
    """When it was sent."""
    ready_at: datetime | None = None
    """When it became ready, or when its delay ends. This is None once it has finished."""
    finished_at: datetime | None = None
    """When it was done, died or was cancelled."""

    @property
    def finished(self) -> bool:
        """Whether it is done, dead or cancelled."""
        return self.state in ("done", "dead", "cancelled")


class _Details(msgspec.Struct, array_like=True, gc=False):
    """What is kept of a message beside its reply."""

    state: Ending
    kind: str | None = None
    priority: int = 0
    attempt: int = 0
    progress: msgspec.Raw = _NO_PROGRESS


_encode = msgspec.json.Encoder().encode
_decode_details = msgspec.json.Decoder(_Details).decode


def kept_for(extras: Extras, keep_results: float | None) -> float:
    """Give the seconds for which a message's outcome is kept, by its own and its queue's wishes."""
    if extras.reply_kept_for is not None:
        return extras.reply_kept_for
    return keep_results or (REQUEST_KEPT_FOR if extras.reply_to else 0.0)


def token_of(queue: str, row: Row, extras: Extras) -> str:
    """Give the key under which a message's outcome is stored."""
    return extras.reply_to or reply_token(queue, row.id)


def packed_details(row: Row, extras: Extras, state: Ending, attempt: int) -> bytes:
    """Encode what a status will show of a message that is no longer stored."""
    progress = extras.progress or _NO_PROGRESS
    return _encode(_Details(state, row.kind, row.priority, attempt, progress))


def status_of_message(stored: Stored, id: str) -> JobStatus:
    """Describe a job whose message is still stored. A session is one job."""
    row, shown = stored.row, list(letters(stored))
    letter = next((it for it in shown if it.id == id), shown[0])
    state = "cancelled" if row.is_cancelled else cast(JobState, letter.state)
    return JobStatus(
        id,
        state,
        letter.kind,
        row.priority,
        attempt=row.attempts + (stored.state is State.RUNNING),
        progress=letter.progress,
        error=CANCELLED if row.is_cancelled else stored.reason,
        traceback=stored.traceback,
        body=letter.body,
        sent_at=letter.sent_at,
        ready_at=None if state in ("dead", "cancelled") else letter.since,
        finished_at=letter.since if state == "dead" else None,
    )


def status_of_reply(reply: Reply, id: str) -> JobStatus:
    """Describe a job by the outcome that was kept of it."""
    failed = reply.outcome == FAILED_REPLY
    details = (
        _decode_details(reply.details) if reply.details else _Details("dead" if failed else "done")
    )
    return JobStatus(
        id,
        details.state,
        details.kind,
        details.priority,
        details.attempt,
        progress=bodies.decode(bytes(details.progress)),
        error=reply.value.decode() if failed else None,
        result=None if failed else value_of(reply),
        sent_at=_moment(reply.sent_at),
        finished_at=_moment(reply.ended_at),
    )


def value_of(reply: Reply, decode: bodies.Decode = bodies.decode) -> Any:
    """Give what a handler returned."""
    return reply.value if reply.outcome == RAW_REPLY else decode(reply.value)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
