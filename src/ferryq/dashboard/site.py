"""The dashboard's addresses.

They are all at one level and take names in the query, so links can be relative, which works under
any prefix, and a queue's name can be any text.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ferryq.app import App
from ferryq.dashboard import actions, asked, data, messages, pages
from ferryq.dashboard.access import Auth, Gate
from ferryq.dashboard.notices import Submissions
from ferryq.errors import ConfigError, FerryqError
from ferryq.monitoring.deadline import read_within

Endpoint = Callable[[Request], Response]

READS: dict[str, Endpoint] = {
    "/": pages.overview,
    "/queue": pages.queue,
    "/status": pages.status,
    "/messages": messages.listing,
    "/job": messages.job,
    "/confirm": actions.confirmation,
    "/timeline": data.timeline,
    "/overview": data.overview,
    "/backlog": data.backlog,
}


def create(app: App, *, auth: Auth, hosts: Iterable[str] = ()) -> Starlette:
    """Make the dashboard of `app`, as an ASGI application.

    `auth` is a `Token`, a function of the request, or `ALREADY_AUTHENTICATED`. `hosts` are the
    names that browsers reach it by, apart from loopback and the server's own address.
    """
    if not callable(auth) or isinstance(auth, type):
        raise ConfigError(
            'auth must be ferryq.dashboard.Token("secret"), a function of the request, '
            "or ferryq.dashboard.ALREADY_AUTHENTICATED"
        )
    site = Starlette(
        routes=[
            *(Route(path, _with_deadline(read)) for path, read in READS.items()),
            *(Route(f"/{name}", actions.perform, methods=["POST"]) for name in actions.ACTIONS),
            Route("/metrics", data.metrics),
            Route("/healthz", data.health),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[Middleware(Gate, auth, [hosts] if isinstance(hosts, str) else list(hosts))],
        exception_handlers={HTTPException: pages.problem, FerryqError: pages.problem},
    )
    site.state.ferryq, site.state.submissions = app, Submissions()
    return site


def _with_deadline(read: Endpoint) -> Endpoint:
    return lambda request: read_within(asked.app(request), partial(read, request))
