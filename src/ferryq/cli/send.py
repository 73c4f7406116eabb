"""`ferryq send`: a file of records becomes messages, all of them or none."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from os import fstat
from os.path import isfile
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import typer

from ferryq.cli.common import (
    BrokerOption,
    ConfigOption,
    DatabaseOption,
    EncodingOption,
    FormatOption,
    JsonOption,
    QueueArgument,
    open_app,
)
from ferryq.cli.records import read_records
from ferryq.cli.records.formats import FORMATS
from ferryq.cli.records.outgoing import Messages
from ferryq.cli.records.text import Records
from ferryq.cli.terminal import console, print_json, say
from ferryq.config import unknown
from ferryq.errors import ConfigError
from ferryq.insight.wording import counted
from ferryq.outgoing import RefusedItem
from ferryq.queue import Queue
from ferryq.storage.store import Store

STANDARD_INPUT = "-"
PROGRESS_EVERY = 256


def _field(what: str) -> Any:
    return typer.Option(metavar="NAME", help=f"The field that holds each record's {what}.")


def send(
    queue: QueueArgument,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="The records; by default -, standard input."),
    ] = None,
    format: FormatOption = None,
    encoding: EncodingOption = "utf-8-sig",
    priority: Annotated[
        str | None,
        typer.Option(metavar="P", help="low, normal, high, or -100 to 100, for every record."),
    ] = None,
    priority_field: Annotated[str | None, _field("priority, which beats --priority")] = None,
    kind: Annotated[
        str | None, typer.Option(metavar="NAME", help="Picks among the queue's handlers.")
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="Hold the messages back, as in 10s or 5m.")
    ] = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="TIME", help="Make dead letters of any left after this.")
    ] = None,
    properties: Annotated[
        list[str] | None,
        typer.Option("--property", metavar="KEY=VALUE", help="For rules and filters. Repeatable."),
    ] = None,
    property_field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A field to copy to the properties. Repeatable."),
    ] = None,
    id_field: Annotated[str | None, _field("id, by which duplicates are dropped")] = None,
    tenant_field: Annotated[str | None, _field("tenant")] = None,
    order_key_field: Annotated[str | None, _field("order key")] = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send the records of a JSON Lines, JSON, CSV or TSV file.

    Each record becomes one message. If any is bad, its line is named and nothing is sent.
    """
    file = _file_to_read(queue, file)
    destination = open_app(database, config, broker, create=True).queue(queue)
    _refuse_mistyped(destination)
    shared = dict(map(_property, properties or ()))
    named = {
        "priority": priority_field,
        "id": id_field,
        "tenant": tenant_field,
        "order_key": order_key_field,
    }
    fields = {option: field for option, field in named.items() if field is not None}
    expected = next(iter([*fields.values(), *(property_field or ())]), None)
    name = "standard input" if file == STANDARD_INPUT else file
    with _opened(file) as stream:
        records = read_records(
            stream, name=name, format=format, encoding=encoding, expect_field=expected
        )
        with _progress(records, stream) if sys.stderr.isatty() else nullcontext(records) as shown:
            messages = Messages(shown, name, fields, property_field or (), shared)
            try:
                sent = destination.send_many(
                    messages, priority=priority, kind=kind, properties=shared, delay=delay, ttl=ttl
                )
            except RefusedItem as error:
                raise messages.refusal(error.reason) from None
    if as_json:
        print_json(sent._asdict())
    else:
        dropped = f", and dropped {counted(sent.duplicates, 'duplicate')}" * bool(sent.duplicates)
        say(f"Sent {counted(sent.sent, 'message')} to {queue}{dropped}.")


def _file_to_read(queue: str, file: str | None) -> str:
    """With its queue left out, `send orders.csv` would wait on standard input, or send nothing."""
    if file is None and Path(queue).suffix[1:].lower() in FORMATS and isfile(queue):
        raise ConfigError(
            f"{queue} is a file; name its queue first, as in `ferryq send QUEUE {queue}`"
        )
    return STANDARD_INPUT if file is None else file


def _refuse_mistyped(queue: Queue) -> None:
    """Its messages would wait where no worker looks, and the command would succeed."""
    store = queue.app.store
    if "/" in queue.name:
        stored, topic = store.declarations(), queue.name.partition("/")[0]
        if stored[topic].is_topic and queue.name not in stored.declared:
            known = [name for name, it in stored.declared.items() if it.topic == topic]
            raise unknown("subscription", queue.name, known or [topic])
    if type(store) is not Store:
        from ferryq.brokers.store import BrokerStore  # Without a broker it need not be loaded.

        if isinstance(store, BrokerStore):
            store.require_entities(queue.name)


def _property(written: str) -> tuple[str, Any]:
    """The value is text, unless it is a JSON number, boolean or quoted string."""
    key, equals, value = written.partition("=")
    if not key or not equals:
        raise ConfigError(f"write --property as KEY=VALUE, as in tier=paying, not {written!r:.60}")
    with suppress(ValueError):
        return key, msgspec.json.decode(value, type=int | float | bool | str)
    return key, value


def _opened(file: str) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if file == STANDARD_INPUT else open(file, "rb")


@contextmanager
def _progress(records: Records, stream: BinaryIO) -> Iterator[Records]:
    from rich.progress import Progress

    size = fstat(stream.fileno()).st_size if stream.seekable() else None
    # A bar would be drawn over records that are being typed.
    with Progress(console=console(stderr=True), transient=True, disable=stream.isatty()) as bar:
        reading = bar.add_task("Reading", total=size)

        def watched() -> Records:
            for count, record in enumerate(records):
                if count % PROGRESS_EVERY == 0:
                    read = stream.tell() if size else 0
                    bar.update(reading, completed=read, description=f"Reading {count:,}")
                yield record
            bar.remove_task(reading)
            bar.add_task("Sending", total=None)

        yield watched()
