"""Where messages are kept. The rest of Ferryq sees `Store`, `Source` and `Transaction`."""

import os
import re
from pathlib import Path

from ferryq.errors import ConfigError, needing_extra
from ferryq.storage.database import Database
from ferryq.storage.options import ConnectionOptions

# Taken for a path, these would put a password in a file's name.
MEANT_FOR_POSTGRES = (
    r"\s*(postgres(ql)?(:|//)|(host|hostaddr|port|dbname|user|password|service)\s*=)"
)


def open_database(
    location: str | os.PathLike[str],
    options: ConnectionOptions | None = None,
    directory: Path | None = None,
) -> Database:
    """Open the database at a path or URL. Nothing connects until it is used."""
    location, options = os.fspath(location), options or ConnectionOptions()
    scheme, is_url, rest = location.partition("://")
    dialect = scheme.strip().lower().partition("+")[0]
    if is_url and dialect in ("postgres", "postgresql"):
        return _postgres(f"postgresql://{rest}", options)
    if is_url and dialect == "sqlite":
        location = rest.removeprefix("/")
    elif is_url or re.match(MEANT_FOR_POSTGRES, location, re.IGNORECASE):
        raise ConfigError(
            "the database must be a SQLite file's path or a postgresql:// URL"
            + (f", not a {scheme!r:.30} URL" if scheme.isalnum() and is_url else "")
        )
    if location in ("", ":memory:") or location.startswith("file:") or "\0" in location:
        raise ConfigError(f"a durable queue needs a file: give a path, not {location!r:.60}")
    from ferryq.storage.sqlite.database import SqliteDatabase

    return SqliteDatabase((directory or Path()) / Path(location).expanduser(), options)


def _postgres(url: str, options: ConnectionOptions) -> Database:
    with needing_extra("postgres"):
        from ferryq.storage.postgres.database import PostgresDatabase
    return PostgresDatabase(url, options)
