"""`ferryq dashboard`: serve the web dashboard."""

import socket
from ipaddress import ip_address
from typing import Annotated

import typer

from ferryq.cli.common import ExistingApp
from ferryq.errors import ConfigError


def dashboard(
    app: ExistingApp,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8765,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            envvar="FERRYQ_DASHBOARD_TOKEN",
            help="Ask for this as the password or bearer token. The variable keeps it out of ps.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that browsers reach it by. May be repeated."),
    ] = None,
) -> None:
    """Serve charts, messages and dead letters to a browser."""
    from ferryq.dashboard import Token, access, create, serving

    auth = access.from_this_machine if token is None else Token(token)
    app.store.declarations()  # An unusable database is best reported here.
    listener = listen(host, port, loopback_only=token is None)
    name = f"[{host}]" if ":" in host else host
    site = create(app, auth=auth, hosts=[name, *(allow_host or [])])
    print(f"The dashboard is at http://{name}:{listener.getsockname()[1]}/", flush=True)
    serving.run(site, listener)


def listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """Open the dashboard's socket, or say why it cannot be."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"--host {host} would let others in; set FERRYQ_DASHBOARD_TOKEN, or pass --token"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error}; choose another --port or --host"
        ) from None
