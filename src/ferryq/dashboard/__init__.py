"""The web dashboard, as an ASGI app that can be served alone or mounted in another."""

from ferryq.errors import needing_extra

with needing_extra("dashboard"):
    from ferryq.dashboard.access import ALREADY_AUTHENTICATED, Token
    from ferryq.dashboard.site import create

__all__ = ["ALREADY_AUTHENTICATED", "Token", "create"]
