"""The numbered steps by which a database reaches the current schema.

Each database has a folder for each version, whose scripts run in the order of their names. A new
database takes every step, so the schema is written down only once. All the steps share one
transaction, so a process that is killed midway leaves the database as it was.
"""

import re
from functools import cache
from pathlib import Path
from time import monotonic, sleep

from ferryq.errors import StorageError, Unavailable
from ferryq.storage.connection import Connection, atomically
from ferryq.storage.errors import Busy
from ferryq.storage.options import WORKERS
from ferryq.storage.queries import query

SCHEMA_VERSION = 2
LOCK_TIMEOUT = 90.0
PAUSE_AFTER_BUSY = 0.5

# Tools that drop the tables that they do not know leave this view or this function behind.
MARKERS = {"ferryq_installed", "ferryq_refuse_commit"}
TABLE_CHANGE = re.compile(
    r"^(create|drop|alter) table (?:\{schema\}\.)?(\w+)(?: rename to (\w+))?", re.MULTILINE
)


def tables_vanished(label: str) -> StorageError:
    """The error for a database that has lost tables."""
    return StorageError(
        f"{label} has lost Ferryq's tables, as when a migration tool drops those that it does not "
        "know; restore a backup, or start again with no messages by `ferryq migrate --recreate`"
    )


def ensure_schema(connection: Connection) -> None:
    """Create or migrate the schema if need be, in the connection's transaction if it has one."""
    deadline = monotonic() + LOCK_TIMEOUT
    while installed_version(connection) < SCHEMA_VERSION:
        try:
            # Like a worker, it gives up a wait for a lock, behind which others would queue.
            with atomically(connection, WORKERS):
                connection.fetch("migrations.lock")
                _migrate(connection, installed_version(connection))
        except Busy:
            if monotonic() > deadline:
                raise Unavailable(
                    f"{connection.database.label} cannot be migrated while another transaction "
                    "holds its locks; end that transaction"
                ) from None
            sleep(PAUSE_AFTER_BUSY)


def installed_version(connection: Connection) -> int:
    """Give the schema's version, or 0 for none. Refuse one that this process cannot use."""
    database = connection.database
    version = _stored_version(connection)
    if version > SCHEMA_VERSION:
        raise StorageError(
            f"{database.label} has Ferryq's schema version {version}, from a newer release than "
            f"this one (version {SCHEMA_VERSION}); upgrade Ferryq"
        )
    if version < SCHEMA_VERSION and not database.options.creates:
        found = f"Ferryq's older schema version {version}" if version else "no tables of Ferryq's"
        raise StorageError(
            f"{database.label} has {found}; if it is the right database, run `ferryq migrate`"
        )
    return version


def _stored_version(connection: Connection) -> int:
    database, earlier = connection.database, None
    # Another process may migrate between the two reads, so only a repeat proves a loss.
    while (found := _version_and_names(connection)) != earlier:
        version, names = earlier = found
        if version > SCHEMA_VERSION or _is_whole(database.dialect, version, names):
            return version
    if database.options.recreates:
        return 0
    raise tables_vanished(database.label)


def _version_and_names(connection: Connection) -> tuple[int, set[str]]:
    names = {name for _, name in connection.fetch("migrations.objects")}
    version = connection.fetch_value("migrations.version") if "ferryq_meta" in names else None
    return version or 0, names


def _is_whole(dialect: str, version: int, names: set[str]) -> bool:
    return names >= tables(dialect, version) if version else not names & (MARKERS | tables(dialect))


def _migrate(connection: Connection, installed: int) -> None:
    dialect = connection.database.dialect
    if not installed:
        _drop_remains(connection)
    for script in scripts(dialect, installed):
        connection.run_script(script)


def _drop_remains(connection: Connection) -> None:
    """Drop what is left of a schema whose tables have vanished."""
    dialect = connection.database.dialect
    cascade = " cascade" if dialect == "postgres" else ""
    for kind, name in connection.fetch("migrations.objects"):
        if name in own_names(dialect):
            connection.run_script(f"drop {kind} if exists {{schema}}.{name}{cascade};")


def scripts(dialect: str, installed: int, wanted: int = SCHEMA_VERSION) -> list[str]:
    """Give the scripts that take a database from the `installed` version, or 0, to `wanted`."""
    folder = Path(__file__).with_name(dialect) / "migrations"
    steps = [
        script.read_text("utf-8")
        for version in range(installed + 1, wanted + 1)
        for script in sorted((folder / str(version)).glob("*.sql"))
    ]
    if steps and dialect == "postgres" and wanted == SCHEMA_VERSION:
        steps.append(query(dialect, "{schema}", "functions.define"))
    return steps


@cache
def own_names(dialect: str) -> frozenset[str]:
    """Give every name in Ferryq's schema, in any version. A user's table may share the prefix."""
    return frozenset(re.findall(r"\bferryq_\w+", "\n".join(scripts(dialect, 0))))


@cache
def tables(dialect: str, version: int = SCHEMA_VERSION) -> frozenset[str]:
    """Give the names of the tables in a version of the schema."""
    names = set()
    for verb, name, new_name in TABLE_CHANGE.findall("".join(scripts(dialect, 0, version))):
        if verb == "create":
            names.add(name)
        if verb == "drop" or new_name:
            names.discard(name)
        if new_name:
            names.add(new_name)
    return frozenset(names)
