"""What a request is about."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ferryq import insight, limits
from ferryq.app import App
from ferryq.errors import ConfigError
from ferryq.queue import Queue


def app(request: Request) -> App:
    found: App = request.app.state.ferryq
    return found


def queue(request: Request, *, may_be_empty: bool = False) -> Queue:
    """Also serves for a topic. Unlike `App.queue`, it declares nothing."""
    name = limits.checked_name(request.query_params.get("queue"), "queue", ConfigError)
    if not may_be_empty and name not in insight.queue_names(app(request)):
        raise HTTPException(404, f"there is no queue named {name!r:.200}, or it holds nothing now")
    return Queue(app(request), name)
