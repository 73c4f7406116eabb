"""`ferryq migrate` and `provision`: making ready the database and the broker."""

from dataclasses import replace
from typing import Annotated

import typer

from ferryq.cli.common import ConfigOption, DatabaseOption, JsonOption, UsersApp, create_app
from ferryq.cli.terminal import print_json, say
from ferryq.storage.migrations import SCHEMA_VERSION

RecreateOption = Annotated[
    bool,
    typer.Option(
        "--recreate",
        help="If some of Ferryq's tables have been dropped, drop the rest and make them all again.",
    ),
]


def migrate(
    database: DatabaseOption = None,
    config: ConfigOption = None,
    recreate: RecreateOption = False,
    as_json: JsonOption = False,
) -> None:
    """Create Ferryq's tables, or bring them up to date.

    First use does the same. Run this where the application's role may not change tables.
    """
    store = create_app(database, config).store
    store.database.options = replace(store.database.options, recreates=recreate)
    store.declarations()
    if as_json:
        print_json({"database": store.database.label, "schema_version": SCHEMA_VERSION})
    else:
        say(f"{store.database.label} is at schema version {SCHEMA_VERSION}.")


def provision(app: UsersApp, as_json: JsonOption = False) -> None:
    """Create the app's queues, topics and subscriptions on its broker. Safe to repeat."""
    entities = app.provision()
    app.close()
    if as_json:
        print_json(entities)
    else:
        say(*[f"{entity} is ready" for entity in entities] or ["The app declares no queue"])
