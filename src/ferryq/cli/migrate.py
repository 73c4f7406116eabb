"""`ferryq migrate`."""

from ferryq.cli.common import ConfigOption, DatabaseOption, JsonOption, open_app
from ferryq.cli.terminal import print_json, say
from ferryq.storage.database import SCHEMA_VERSION


def migrate(
    database: DatabaseOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Create Ferryq's tables, or check that they are up to date.

    First use does the same. Run this where the application's role may not create tables.
    """
    store = open_app(database, config, create=True).store
    store.declarations()
    if as_json:
        print_json({"database": store.database.label, "schema_version": SCHEMA_VERSION})
    else:
        say(f"{store.database.label} is at schema version {SCHEMA_VERSION}.")
