"""Metrics for Prometheus. They come from the database, and so cover every worker."""

import json
import socket
import threading
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs

from ferryq import insight
from ferryq.app import App
from ferryq.brokers.errors import BrokerError
from ferryq.errors import ConfigError, StorageError, needing_extra
from ferryq.monitoring.deadline import Locked, check_health, read_within

with needing_extra("prometheus"):
    from prometheus_client import generate_latest
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector

    from ferryq.integrations import prometheus_metrics as metrics

__all__ = ["Metrics", "serve"]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
DEADLINE = 5.0
"""Prometheus gives up a scrape after ten seconds, unless it is told otherwise."""


class Metrics(Collector):
    """A collector, which can also be added to a registry of the application's own."""

    def __init__(self, app: App) -> None:
        self._app = app
        self.is_stale = False
        """Whether the last collection failed to read the figures."""

    def describe(self) -> list[Metric]:
        """Describe nothing, so that a registry need not query the database to learn the names."""
        return []

    def collect(self) -> list[Metric]:
        """Read the current figures. If that fails or takes too long, give only `ferryq_stale`."""
        try:
            found = read_within(self._app, partial(metrics.current, self._app), DEADLINE)
        except StorageError:
            found = None
        self.is_stale = found is None
        return found or metrics.stale()


def scrape(app: App) -> tuple[HTTPStatus, bytes]:
    """Answer a request for /metrics, with a status and a body in Prometheus's text format."""
    body = generate_latest(collector := Metrics(app))
    return HTTPStatus.SERVICE_UNAVAILABLE if collector.is_stale else HTTPStatus.OK, body


class Server(ThreadingHTTPServer):
    """The server that `serve` starts. Stop it with `close`, or use it in `with`."""

    def __init__(self, app: App, host: str, port: int) -> None:
        self.app = app
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.port = self.server_address[1]

    def close(self) -> None:
        """Stop serving, and free the port."""
        self.shutdown()
        self.server_close()

    def __exit__(self, *_: object) -> None:
        self.close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        app, (path, _, query) = self.server.app, self.path.partition("?")
        try:
            if path == "/metrics":
                self._reply(*scrape(app), CONTENT_TYPE)
            elif path == "/backlog":
                queues = parse_qs(query).get("queue", [])
                backlog = read_within(app, partial(insight.backlog, app, queues), DEADLINE)
                self._reply(HTTPStatus.OK, json.dumps(backlog).encode(), "application/json")
            elif path == "/healthz":
                check_health(app)
                self._reply(HTTPStatus.OK, b"ok\n")
            else:
                self._reply(HTTPStatus.NOT_FOUND, b"try /metrics, /backlog or /healthz\n")
        except ConfigError as error:
            self._reply(HTTPStatus.BAD_REQUEST, f"{error}\n".encode())
        except Locked:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"the database is locked\n")
        except StorageError as error:
            failed = "broker" if isinstance(error, BrokerError) else "database"
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, f"the {failed} cannot be read\n".encode())

    def _reply(self, status: int, body: bytes, type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes would drown the worker's own log."""


def serve(app: App, port: int, host: str = "127.0.0.1") -> Server:
    """Serve /metrics, /backlog and /healthz in the background. Port 0 takes any that is free."""
    try:
        server = Server(app, host, port)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot serve metrics on {host}:{port}: {error}; choose another port or host"
        ) from None
    threading.Thread(target=server.serve_forever, name="ferryq-metrics", daemon=True).start()
    return server
