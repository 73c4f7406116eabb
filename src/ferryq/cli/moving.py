"""`ferryq export` and `ferryq import`: carrying queues whole from one database to another."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

import typer

from ferryq.app import App
from ferryq.cli.common import CreatedApp, ExistingApp, JsonOption, existing_queue
from ferryq.cli.files import STANDARD, opened
from ferryq.cli.records.exports import read_export
from ferryq.cli.terminal import complain, print_json, say
from ferryq.errors import ConfigError
from ferryq.insight import queue_names
from ferryq.model import exports
from ferryq.monitoring.wording import counted
from ferryq.storage import dead_reports


def export(
    app: ExistingApp,
    queues: Annotated[
        list[str] | None,
        typer.Argument(metavar="[QUEUE]...", help="Queues or topics. By default, all of them."),
    ] = None,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            show_default=False,
            help="A new file, compressed if it ends in .gz. By default, standard output.",
        ),
    ] = STANDARD,
) -> None:
    """Write out queues whole, for `ferryq import`: messages, dead letters and schedules.

    It removes nothing. Stop senders and workers first.
    """
    if app.store.carrier:
        raise _needs_database("export", "a broker is set")
    names = _with_dependants(app, queues) if queues else queue_names(app)
    declarations = app.store.declarations()
    if carried := [name for name in names if declarations[name].provisioned]:
        raise _needs_database("export", f"{carried[0]!r} is on a broker")
    counts: Counter[str] = Counter()
    with app.store.monitor() as monitor:
        pools = [pool for worker in monitor.workers() for pool in worker["pools"]]
    with _created(output) as file:
        if served := {queue for pool in pools for queue in pool["queues"]}.intersection(names):
            complain(f"a worker still serves {min(served)!r}, so messages may be handled twice")
        for record in app.store.export(names, is_whole=not queues):
            file.write(exports.encode(record) + b"\n")
            if isinstance(record, exports.MessageRecord):
                counts["dead" if record.state == "dead" else "messages"] += record.parts or 1
            elif isinstance(record, exports.ScheduleRecord):
                counts["schedules"] += 1
    print(f"Exported {_summary(counts)}.", file=sys.stderr)


def import_(
    app: CreatedApp,
    file: Annotated[
        str,
        typer.Argument(
            metavar="[FILE]",
            show_default=False,
            help="What `ferryq export` wrote. By default, standard input.",
        ),
    ] = STANDARD,
    again: Annotated[
        bool, typer.Option("--again", help="Even if this database has imported it before.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Store all that an export holds, or nothing. Ids, delays and attempts stay as they were."""
    if file == STANDARD and sys.stdin.isatty():
        raise ConfigError("name the file to import, or pipe `ferryq export` into this command")
    if (store := app.store).carrier:
        raise _needs_database("import", "a broker is set")
    with opened(file) as (stream, name):
        start, records = read_export(stream, name)
        with store.importing() as importing:
            if not (importing.is_first_of(start) or again):
                raise ConfigError(
                    f"{store.database.label} has imported this export before; add --again if you "
                    "mean to, which brings back the messages that it has handled since"
                )
            importing.store(records)
    counts = importing.counts
    if as_json:
        print_json({name: counts[name] for name in ("messages", "dead", "schedules", "skipped")})
        return
    say(f"Imported {_summary(counts)}.")
    if counts["skipped"]:
        say(f"Skipped {counted(counts['skipped'], 'message')} that the database already had.")


def _needs_database(command: str, problem: str) -> ConfigError:
    return ConfigError(
        f"{command} works only on queues that the database holds, and {problem}; "
        "move a broker's messages with the broker's own tools"
    )


def _with_dependants(app: App, queues: list[str]) -> list[str]:
    """Add each topic's subscriptions, and the deaths that `on_dead` has yet to be told of."""
    names = {existing_queue(app, name).name for name in queues}
    names |= {name for name, it in app.store.declarations().declared.items() if it.topic in names}
    return sorted(names | set(map(dead_reports.queue_for, names)))


@contextmanager
def _created(output: str) -> Iterator[IO[bytes]]:
    """Open the output. A file is never overwritten, and never left unfinished."""
    if output == STANDARD:
        if sys.stdout.isatty():
            raise ConfigError("an export is not for the terminal; give --output FILE, or a pipe")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    from xopen import xopen  # Importing it would slow the commands that write no file.

    try:
        Path(output).touch(mode=0o600, exist_ok=False)  # Bodies may be private.
    except FileExistsError:
        raise ConfigError(f"{output} exists; remove it, or give another --output") from None
    try:
        with xopen(output, "wb", threads=0) as file:
            yield file
    except BaseException:
        Path(output).unlink()
        raise


def _summary(counts: Counter[str]) -> str:
    messages, dead = counted(counts["messages"], "message"), counted(counts["dead"], "dead letter")
    return f"{messages}, {dead} and {counted(counts['schedules'], 'schedule')}"
