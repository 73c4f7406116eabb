"""The pages about queues: all of them, one of them, and what went wrong."""

import shlex
import unicodedata

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ferryq import insight
from ferryq.app import App
from ferryq.dashboard import asked
from ferryq.dashboard.rendering import page
from ferryq.errors import StorageError
from ferryq.monitoring import wording
from ferryq.storage import limits

QUEUES_A_PAGE = 50
MOST_ROWS = 20
"""The groups, schedules or tenants that one card lists."""
SPANS = {"5m": "5 min", "15m": "15 min", "1h": "1 hour", "6h": "6 hours", "24h": "24 hours"}


def overview(request: Request) -> Response:
    """Show the queues whose names match, a page at a time, with any that need attention first."""
    app, wanted = asked.app(request), request.query_params.get("find", "")
    now, database = insight.overview(app), app.store.database
    found = [queue for queue in now.queues if _folded(wanted) in _folded(queue.name)]
    starts = range(0, len(found) or 1, QUEUES_A_PAGE)
    number = min(max(asked.number(request, "page", 1), 1), len(starts))
    start = starts[number - 1]
    shown = wording.worst_first(found)[start : start + QUEUES_A_PAGE]
    return page(
        request,
        "overview.html",
        now=now,
        database=database.label,
        location=shlex.quote(database.public_location),
        wanted=wanted,
        found=len(found),
        queues=shown,
        start=start,
        number=number,
        pages=len(starts),
        limits=_at_their_limits(app, [queue.name for queue in shown]),
        groups=app.open_groups(MOST_ROWS + 1),
        most_rows=MOST_ROWS,
    )


def _folded(text: str) -> str:
    """Drop the spaces, case and accents, which nobody types as they are stored."""
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return "".join(it for it in letters if not (it.isspace() or unicodedata.combining(it)))


def queue(request: Request) -> Response:
    """Show one queue's priorities, charts, workers and schedules."""
    span = request.query_params.get("span", "15m")
    if span not in SPANS:
        raise HTTPException(400, f"span must be one of {', '.join(SPANS)}")
    found = asked.queue(request)
    now = insight.overview(asked.app(request), [found.name])
    return page(
        request,
        "queue.html",
        now=now,
        queue=now.queues[0],
        workers=[worker for worker in now.workers if found.name in worker.queues],
        limits=_at_their_limits(asked.app(request), [found.name]),
        schedules=found.schedules(),
        most_rows=MOST_ROWS,
        span=span,
        spans=SPANS,
    )


def _at_their_limits(app: App, queues: list[str]) -> list[tuple[str, limits.Reached]]:
    with app.store.monitor() as monitor:
        return monitor.limits_reached(queues, MOST_ROWS + 1)


def status(request: Request) -> Response:
    """Give a queue's heading alone, which stays live above a list that holds still."""
    name = asked.queue(request, may_be_empty=True).name
    [queue] = insight.overview(asked.app(request), [name]).queues
    return page(request, "of_queue.html", queue=queue)


def problem(request: Request, error: Exception) -> Response:
    """Explain an error: as a page for a browser, and in one line for a program."""
    if isinstance(error, HTTPException):
        status, reason = error.status_code, error.detail
    else:
        status, reason = 503 if isinstance(error, StorageError) else 400, str(error)
    if "text/html" not in request.headers.get("accept", ""):
        return PlainTextResponse(f"{reason}\n", status)
    return page(
        request,
        "problem.html",
        status,
        reason=reason,
        may_pass=request.method == "GET" and status in (404, 503),
        back=asked.previous_page(request),
    )
