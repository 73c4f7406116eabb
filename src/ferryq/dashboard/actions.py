"""An operator's changes. Each is a POST whose address says exactly what it may reach.

A dead letter is named by its key, many by a filter that ends at the last one counted, and a waiting
message by its id and the time at which it was sent.
"""

from collections.abc import Callable
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ferryq import insight
from ferryq.dashboard import access, asked, notices
from ferryq.dashboard.messages import CAUSES, pinned
from ferryq.dashboard.notices import Notice, Submissions
from ferryq.dashboard.rendering import link, page
from ferryq.model import priority
from ferryq.model.letters import Death, Letter
from ferryq.monitoring import wording
from ferryq.monitoring.deadline import DEADLINE, check_health
from ferryq.queue import Queue
from ferryq.storage.database import failing_fast
from ferryq.storage.dead_letters import Choice, DeadLetters

Action = Callable[[Request, Queue, str | None], Notice]
"""It is given the priority that the form holds, if any."""

GONE = "as it has finished, or is no longer as it was shown"


def pause(request: Request, queue: Queue, which: str | None) -> Notice:
    """Pause a queue, a band or a level."""
    queue.pause(which)
    return Notice(f"Paused {_scope(queue, which)}. Handlers that are running will finish.")


def resume(request: Request, queue: Queue, which: str | None) -> Notice:
    """Resume a queue, a band or a level, and tell what stays paused."""
    queue.resume(which)
    left = queue.app.store.declarations()[queue.name].paused
    rest = f" Still paused: {priority.describe(left)}." if left else ""
    return Notice(f"Resumed {_scope(queue, which)}.{rest}")


def _scope(queue: Queue, which: str | None) -> str:
    return f"{priority.describe(priority.levels(which))} of {queue.name}" if which else queue.name


def retry(request: Request, queue: Queue, _: str | None) -> Notice:
    """Give the dead letters that were shown a fresh set of attempts."""
    if queue.app.store.declarations()[queue.name].is_topic:
        done = "Routed {} again. Any that still match no subscription are dead letters again."
    else:
        done = "Sent {} back for a fresh set of attempts."
    return _change_dead(request, queue, DeadLetters.retry, done)


def purge(request: Request, queue: Queue, _: str | None) -> Notice:
    """Delete the dead letters that were shown."""
    return _change_dead(request, queue, DeadLetters.purge, "Deleted {}.")


def _change_dead(
    request: Request, queue: Queue, verb: Callable[[DeadLetters, Choice], int], done: str
) -> Notice:
    dead, shown = queue.app.store.queue(queue.name).dead_letters, asked.number(request, "count")
    if "key" in request.query_params:
        changed = verb(dead, [Death.parse(request.query_params["key"])])
    elif (matching := asked.dead_filter(request)).until is None:
        raise HTTPException(400, "say which dead letters are meant, by a key or an until")
    elif (found := dead.summary(matching, 1).messages) > shown:
        # A death is dated before it commits, so one can appear among those that were counted.
        grown = f"{found:,} dead letters match now, not {shown:,}"
        return Notice(f"Nothing was changed: {grown}. Look at them, and try again.", False)
    else:
        changed = verb(dead, matching)
    if not changed:
        return Notice("Nothing was changed: what was shown is already retried or deleted.", False)
    text = done.format(wording.counted(changed, "dead letter"))
    if changed < shown:
        return Notice(f"{text} The other {shown - changed:,} had already gone.", False)
    return Notice(text)


def cancel(request: Request, queue: Queue, _: str | None) -> Notice:
    """Cancel the message that was shown, even while it runs."""
    letter = _unfinished(request, queue)
    if not (letter and queue.cancel(letter.id, running=True)):
        return Notice(f"Nothing was cancelled, {GONE}.", False)
    return Notice(f"Cancelled {wording.counted(letter.session_size or 1, 'message')}.")


def reprioritize(request: Request, queue: Queue, to: str | None) -> Notice:
    """Change the priority of the waiting message that was shown."""
    level, letter = priority.level(to), _unfinished(request, queue)
    if not (letter and queue.reprioritize(letter.id, level)):
        return Notice("Nothing was changed, as that message is no longer waiting.", False)
    changed = wording.counted(letter.session_size or 1, "message")
    return Notice(f"Changed the priority of {changed} to {wording.priority(level)}.")


def _unfinished(request: Request, queue: Queue) -> Letter | None:
    """Give the message that was shown, and not a later one that has taken its id."""
    query = request.query_params
    for _, status, letter in insight.search(asked.app(request), query.get("id", ""), [queue.name]):
        if letter and not status.finished and letter.sent_at.isoformat() == query.get("sent"):
            return letter
    return None


ACTIONS: dict[str, Action] = {
    action.__name__: action for action in (pause, resume, retry, purge, cancel, reprioritize)
}


async def perform(request: Request) -> Response:
    """Carry out a form, and lead back to the page that it came from."""
    return await run_in_threadpool(_perform, request, await access.checked_form(request))


@failing_fast()
def _perform(request: Request, form: dict[str, str]) -> Response:
    name, which = request.scope["path"].rpartition("/")[2], form.get("priority")
    # An action cannot be given up halfway, so none begins unless the database answers.
    check_health(asked.app(request), DEADLINE)
    queue = asked.queue(request, may_be_empty=name != "pause")
    submissions: Submissions = request.app.state.submissions
    notice = submissions.answer(
        (name, request.url.query, form["csrf"], which),
        partial(ACTIONS[name], request, queue, which),
    )
    back = asked.previous_page(request, form.get("back")) or _home_of(name, queue)
    response = RedirectResponse(back, 303)
    notices.leave(response, notice)
    return response


def _home_of(action: str, queue: Queue) -> str:
    if action in ("pause", "resume"):
        return link("queue", queue=queue.name)
    return link(
        "messages", queue=queue.name, state="dead" if action in ("retry", "purge") else None
    )


def confirmation(request: Request) -> Response:
    """Show exactly what an action would reach, above the form that carries it out."""
    queue, query = asked.queue(request, may_be_empty=True), request.query_params
    if (action := query.get("action")) not in ("retry", "purge", "cancel"):
        raise HTTPException(400, "action must be retry, purge or cancel")
    dead = queue.app.store.queue(queue.name).dead_letters
    letter = summary = None
    if action == "cancel":
        letter = _unfinished(request, queue)
        target: dict[str, str | None] = {"id": query.get("id"), "sent": query.get("sent")}
    elif "key" in query:
        letter = next(iter(dead.with_key(query["key"])), None)
        target = {"key": query["key"]}
    else:
        matching = asked.dead_filter(request)
        summary = dead.summary(matching, CAUSES)
        target = pinned(matching, summary)
    count = summary.messages if summary else (letter.session_size or 1) if letter else 0
    return page(
        request,
        "confirm.html",
        action=action,
        queue=queue.name,
        address=link(action, queue=queue.name, count=count, **target),
        count=count,
        letter=letter,
        summary=summary,
        target=target,
        back=asked.previous_page(request) or _home_of(action, queue),
    )
