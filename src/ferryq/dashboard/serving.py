"""Serving the dashboard alone."""

import socket

from starlette.types import ASGIApp

from ferryq.errors import ConfigError

try:
    import uvicorn
except ModuleNotFoundError:
    raise ConfigError('the dashboard needs uvicorn: pip install "ferryq[dashboard]"') from None


def run(site: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(site, log_level="warning", ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
