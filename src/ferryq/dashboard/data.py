"""What programs read: the charts' script, Prometheus, autoscalers and health probes."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ferryq import insight
from ferryq.brokers.errors import BrokerError
from ferryq.dashboard import asked
from ferryq.errors import ConfigError, StorageError
from ferryq.monitoring.deadline import Locked, check_health


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def overview(request: Request) -> Response:
    return _json(insight.overview(asked.app(request)))


def timeline(request: Request) -> Response:
    queue = asked.queue(request)
    return _json(
        insight.timeline(asked.app(request), queue.name, request.query_params.get("span", "1h"))
    )


def backlog(request: Request) -> Response:
    return _json(insight.backlog(asked.app(request), request.query_params.getlist("queue")))


def metrics(request: Request) -> Response:
    try:
        from ferryq.integrations import prometheus
    except ConfigError as error:
        raise HTTPException(501, str(error)) from None
    status, body = prometheus.scrape(asked.app(request))
    return Response(body, status, media_type=prometheus.CONTENT_TYPE)


def health(request: Request) -> Response:
    """Anyone may ask, so the answer names no database."""
    try:
        check_health(asked.app(request))
    except Locked:
        return PlainTextResponse("the database is locked\n", 503)
    except StorageError as error:
        failed = "broker" if isinstance(error, BrokerError) else "database"
        return PlainTextResponse(f"the {failed} cannot be read\n", 503)
    return PlainTextResponse("ok\n")
