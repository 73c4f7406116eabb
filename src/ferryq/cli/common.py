"""What commands share: their options, and finding the app and the queue that they work on."""

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from ferryq.app import App
from ferryq.cli.commands import Depends
from ferryq.errors import ConfigError, FerryqError
from ferryq.insight import queue_names
from ferryq.model.settings import unknown
from ferryq.queue import Queue
from ferryq.storage import open_database

DatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--database",
        "-d",
        metavar="PATH|URL",
        help="A SQLite file or a postgresql:// URL. By default FERRYQ_DATABASE, then ferryq.toml.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The settings file, if not ./ferryq.toml."),
]
BrokerOption = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="URL",
        envvar="FERRYQ_BROKER",
        help="An amqp:// URL or a Service Bus connection string, if a broker holds the messages.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
QueueArgument = Annotated[
    str, typer.Argument(metavar="QUEUE", help="A queue, a topic, or topic/subscription.")
]
AppArgument = Annotated[
    str, typer.Argument(metavar="MODULE:APP", help="Where the ferryq.App is, as in shop:app.")
]


def create_app(
    database: DatabaseOption = None, config: ConfigOption = None, broker: BrokerOption = None
) -> App:
    """Open an app without handlers, which sets up its database if need be."""
    return App(_given(database), config=config, broker=broker)


CreatedApp = Annotated[App, Depends(create_app)]


def open_app(app: CreatedApp) -> App:
    """Keep an app from making any file or table, or migrating.

    Nor does it store the settings file's queue options, which may be meant for another database.
    """
    app.runtime.sets_up = False
    return app


ExistingApp = Annotated[App, Depends(open_app)]


def load_app(
    target: AppArgument,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
) -> App:
    """Import the user's own app from `module:name`, looking in the current directory first."""
    broker_flag = broker if broker != os.environ.get("FERRYQ_BROKER") else None
    # Set before the import, as a module may use its app or change directory straight away.
    location = (given := _given(database)) and open_database(given).location
    config = config and config.absolute()
    flags = {"DATABASE": location, "BROKER": broker, "CONFIG": config}
    os.environ.update({f"FERRYQ_{name}": str(value) for name, value in flags.items() if value})
    app = _imported(target)
    if config and app.runtime.config_path and app.runtime.config_path.resolve() != config.resolve():
        raise _overruled(target, "config", f"settings file, {app.runtime.config_path}")
    if broker_flag and app.runtime.given_broker not in (None, broker_flag):
        raise _overruled(target, "broker", "broker")
    if location and location != app.store.database.location:
        raise _overruled(target, "database", f"database, {app.store.database.label}")
    return app


UsersApp = Annotated[App, Depends(load_app)]


def _overruled(target: str, flag: str, own: str) -> ConfigError:
    return ConfigError(
        f"{target} names its own {own}, which always wins; "
        f"drop --{flag}, or write App() without one"
    )


def _given(database: str | None) -> str | None:
    """An unset shell variable must not send a command to whichever database is the default."""
    if database == "":
        raise ConfigError("--database is empty; give a path or URL, or leave the option out")
    return database


def _imported(target: str) -> App:
    path, _, name = target.partition(":")
    module_name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(module_name.split(".")):
        raise ConfigError(f"write the app as MODULE:APP, as in shop:app, not {target!r:.60}")
    sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        raise ConfigError(_import_problem(module_name, error)) from error
    apps = {key: value for key, value in vars(module).items() if isinstance(value, App)}
    app = getattr(module, name or next(iter(apps), "app"), None)
    if not isinstance(app, App):
        advice = f"try {module_name}:{next(iter(apps))}" if apps else "it must make one"
        raise ConfigError(f"{module_name} has no ferryq.App named {name or 'app'!r}; {advice}")
    return app


def _import_problem(module: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return f"there is no module {module!r}; run this in its directory, or install it"
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    cause = str(error) if isinstance(error, FerryqError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if frame.name == "<module>":
            return f"{frame.filename}, line {frame.lineno}: {cause}"
    return f"cannot import {module}: {cause}"


def existing_queue(app: ExistingApp, name: QueueArgument) -> Queue:
    """Give a queue that the database knows, or a topic, whose messages are its dead letters."""
    names = queue_names(app)
    if not names:
        raise ConfigError(
            f"unknown queue {name!r:.60}; nothing has been sent to {app.store.database.label}"
        )
    if name not in names:
        raise unknown("queue", name, names[:1000])
    return app.queue(name)


ExistingQueue = Annotated[Queue, Depends(existing_queue)]
