"""The pages about messages: a queue's lists, its dead letters, a search and one job."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ferryq import insight
from ferryq.app import App
from ferryq.dashboard import asked, notices
from ferryq.dashboard.rendering import as_text, page
from ferryq.errors import ConfigError
from ferryq.model import settings
from ferryq.model.causes import DeadFilter, DeadSummary
from ferryq.model.letters import Death, Letter, letters
from ferryq.model.rows import Stored
from ferryq.queue import Queue
from ferryq.runtime.inspection import STATES

PAGE, MOST_MESSAGES = 50, 1000
CAUSES, MOST_CAUSES = 8, 500
SHOWN_OF_A_SESSION = 10


class Entry(NamedTuple):
    """A message or a whole session, cut down to what a page can hold."""

    letter: Letter
    body: str
    properties: str | None

    @classmethod
    def of(cls, stored: Stored) -> "Entry":
        first, *others = islice(letters(stored), SHOWN_OF_A_SESSION)
        body = [it.body for it in (first, *others)] if others else first.body
        properties = as_text(first.properties) if first.properties else None
        return cls(replace(first, body=None, properties={}), as_text(body), properties)


def listing(request: Request) -> Response:
    """Show the messages with an id, or those of a queue that are in one state."""
    if id := request.query_params.get("id"):
        return _search(request, id)
    if "queue" not in request.query_params:
        raise HTTPException(400, "type the id of a message to find it")
    # Removing a queue's last message removes all trace of it, but the operator is still there.
    queue = asked.queue(request, may_be_empty=bool(notices.waiting(request)))
    state = request.query_params.get("state", "ready")
    if state not in STATES:
        raise settings.unknown("state", state, STATES)
    return _dead(request, queue) if state == "dead" else _live(request, queue, state)


def _live(request: Request, queue: Queue, state: str) -> Response:
    limit = min(asked.number(request, "limit", PAGE), MOST_MESSAGES)
    hidden = _refusal(asked.app(request), "peek") if state in ("ready", "running") else None
    rows = [] if hidden else queue.app.store.queue(queue.name).browse(STATES[state], limit + 1)
    entries = list(map(Entry.of, rows))
    return _queue_page(
        request,
        "messages.html",
        queue,
        state=state,
        hidden=hidden,
        entries=entries[:limit],
        has_more=len(entries) > limit,
        next_limit=limit * 4 if limit < MOST_MESSAGES else None,
    )


def _dead(request: Request, queue: Queue) -> Response:
    dead, matching = queue.app.store.queue(queue.name).dead_letters, asked.dead_filter(request)
    most_causes = min(asked.number(request, "causes", CAUSES), MOST_CAUSES) or CAUSES
    summary = dead.summary(matching, most_causes)
    after = request.query_params.get("after")
    entries = []
    if summary.last:
        counted = matching._replace(until=summary.last.timestamp())
        start = Death.parse(after) if after else None
        entries = list(
            map(Entry.of, dead.listed(counted, PAGE + 1, newest_first=True, after=start))
        )
    return _queue_page(
        request,
        "dead.html",
        queue,
        fields=asked.filter_fields(request),
        pinned=pinned(matching, summary),
        summary=summary,
        more_causes=MOST_CAUSES if most_causes < MOST_CAUSES else None,
        entries=entries[:PAGE],
        has_more=len(entries) > PAGE,
        after=after,
    )


def pinned(matching: DeadFilter, summary: DeadSummary) -> dict[str, str | None]:
    """Give a query that means the dead letters that were counted, whenever it is used."""
    since = None if matching.since is None else datetime.fromtimestamp(max(matching.since, 0), UTC)
    times = {"since": since, "until": summary.last}
    return matching._asdict() | {name: it.isoformat() if it else None for name, it in times.items()}


def _search(request: Request, id: str) -> Response:
    app, queues = asked.app(request), request.query_params.getlist("queue") or None
    matches = insight.search(app, id, queues)
    if not matches and (trimmed := id.strip()) not in ("", id):  # as a pasted id often has spaces
        matches = insight.search(app, trimmed, queues)
    return page(
        request,
        "search.html",
        wanted_id=id,
        matches=matches,
        has_broker=bool(app.store.carrier),
        now=_now(app),
    )


def job(request: Request) -> Response:
    """Show one message or its outcome. A key picks one of several dead letters with its id."""
    queue, query = asked.queue(request, may_be_empty=True), request.query_params
    id = query.get("id", "")
    matches = insight.search(asked.app(request), id, [queue.name])
    keyed = [it for it in matches if it.letter and it.letter.key == query.get("key")]
    match = next(iter(keyed or matches), None)
    return _queue_page(request, "job.html", queue, id=id, match=match, others=len(matches) - 1)


def _queue_page(request: Request, template: str, queue: Queue, **context: Any) -> Response:
    app = asked.app(request)
    [view] = insight.overview(app, [queue.name]).queues
    verbs = {verb for verb in ("cancel", "reprioritize") if not _refusal(app, verb)}
    shared = {"now": _now(app), "verbs": verbs, "has_broker": bool(app.store.carrier)}
    return page(request, template, queue=view, **shared, **context)


def _refusal(app: App, feature: str) -> str | None:
    """Tell why the app's broker lacks a feature, if it does."""
    try:
        if app.store.carrier:
            app.store.carrier.require(feature)
    except ConfigError as error:
        return str(error)
    return None


def _now(app: App) -> datetime:
    return datetime.fromtimestamp(app.store.database.now(), UTC)
