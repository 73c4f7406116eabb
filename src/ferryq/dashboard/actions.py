"""An operator's changes. Each is a POST that leads back to the page it came from."""

from collections.abc import Callable
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ferryq.dashboard import access, asked
from ferryq.queue import Queue

Action = Callable[[Queue, str | None, str | None], int | None]
"""Takes a message's id and a priority, if given. Gives how many messages it changed."""


def _one_or_all(id: str | None) -> list[str] | None:
    return None if id is None else [id]


ACTIONS: dict[str, Action] = {
    "pause": lambda queue, _, priority: queue.pause(priority),
    "resume": lambda queue, _, priority: queue.resume(priority),
    "retry": lambda queue, id, _: queue.retry_dead(_one_or_all(id)),
    "purge": lambda queue, id, _: queue.purge_dead(_one_or_all(id)),
    "reprioritize": lambda queue, id, priority: int(queue.reprioritize(id or "", priority or "")),
}


async def perform(request: Request) -> Response:
    form = await access.checked_form(request)
    name, query = request.scope["path"].rpartition("/")[2], request.query_params
    queue = await run_in_threadpool(asked.queue, request)
    changed = await run_in_threadpool(ACTIONS[name], queue, query.get("id"), form.get("priority"))
    if changed is None:
        return RedirectResponse(f"queue?{urlencode({'queue': queue.name})}", 303)
    back = {"queue": queue.name, "state": query.get("state", "dead"), "did": name, "to": changed}
    return RedirectResponse(f"messages?{urlencode(back)}", 303)
