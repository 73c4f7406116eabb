"""The web dashboard, as an ASGI app that can be served alone or mounted in another."""

from ferryq.errors import ConfigError

try:
    from ferryq.dashboard.access import ALREADY_AUTHENTICATED, Token
    from ferryq.dashboard.site import create
except ModuleNotFoundError as error:
    raise ConfigError(
        f'the dashboard needs the module {error.name}: pip install "ferryq[dashboard]"'
    ) from None

__all__ = ["ALREADY_AUTHENTICATED", "Token", "create"]
