"""`ferryq send`: a file of records becomes messages, all of them or none."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import fstat
from os.path import isfile
from typing import Annotated, Any, BinaryIO

import msgspec
import typer

from ferryq.cli.common import CreatedApp, JsonOption, QueueArgument
from ferryq.cli.exits import discard_output
from ferryq.cli.files import STANDARD, PropertyFieldOption, Reader, opened
from ferryq.cli.records.formats import FORMATS, extension
from ferryq.cli.records.outgoing import Messages
from ferryq.cli.records.text import Records
from ferryq.cli.terminal import complain, console, print_json, say
from ferryq.errors import ConfigError, FerryqError
from ferryq.model.outgoing import Outgoing, RefusedItem, SendOptions, drafted, with_options
from ferryq.model.rows import Draft
from ferryq.model.settings import unknown
from ferryq.monitoring.wording import counted
from ferryq.queue import Queue
from ferryq.runtime.sending import Sent
from ferryq.storage import routing

PROGRESS_EVERY = 256


def _field(what: str) -> Any:
    return typer.Option(metavar="NAME", help=f"The field that holds each record's {what}.")


def send(
    app: CreatedApp,
    read: Reader,
    queue: QueueArgument,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="The records; by default -, standard input."),
    ] = None,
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
    property_field: PropertyFieldOption = None,
    id_field: Annotated[str | None, _field("id, by which duplicates are dropped")] = None,
    tenant_field: Annotated[str | None, _field("tenant")] = None,
    order_key_field: Annotated[str | None, _field("order key")] = None,
    as_json: JsonOption = False,
) -> None:
    """Send the records of a JSON Lines, JSON, CSV or TSV file.

    Each record becomes one message. If any is bad, its line is named and nothing is sent.
    """
    file = _file_to_read(queue, file)
    destination = app.queue(queue)
    _refuse_mistyped(destination)
    shared = dict(map(_property, properties or ()))
    named = {
        "priority": priority_field,
        "id": id_field,
        "tenant": tenant_field,
        "order_key": order_key_field,
    }
    fields = {option: field for option, field in named.items() if field is not None}
    options = SendOptions(priority=priority, kind=kind, properties=shared, delay=delay, ttl=ttl)
    unmatched = _Unmatched(destination, options)
    with opened(file) as (stream, name):
        records = read(stream, name=name)
        with _progress(records, stream) if sys.stderr.isatty() else nullcontext(records) as shown:
            messages = Messages(shown, name, fields, property_field or (), shared)
            try:
                sent = destination.send_many(unmatched.count_among(messages), **options)
            except RefusedItem as error:
                raise messages.refusal(error.reason) from None
    _report(queue, sent, as_json)
    unmatched.report(sent)


def _report(queue: str, sent: Sent, as_json: bool) -> None:
    """Print the outcome. A failure to print is no failure to send, which a script would repeat."""
    dropped = f", and dropped {counted(sent.duplicates, 'duplicate')}" if sent.duplicates else ""
    summary = f"Sent {counted(sent.sent, 'message')} to {queue}{dropped}."
    try:
        if as_json:
            print_json(sent._asdict())
        else:
            say(summary)
        print(end="", flush=True)
    except OSError as error:
        discard_output(sys.stdout)
        _warn(f"{summary} Standard output failed: {error.strerror}")


def _warn(problem: str) -> None:
    try:
        complain(problem)
    except OSError:
        discard_output(sys.stderr)


class _Unmatched:
    """Counts the messages for a topic that none of its subscriptions takes."""

    def __init__(self, destination: Queue, options: SendOptions) -> None:
        self._destination, self._options = destination, options
        self._count = 0
        self._are_dropped = False

    def count_among(self, items: Iterable[Any]) -> Iterator[Any]:
        topic, declarations = self._destination.name, self._destination.app.store.declarations()
        if not declarations[topic].is_topic:
            yield from items
            return
        self._are_dropped = declarations[topic].unmatched == "drop"
        shared = with_options(Draft(b""), self._options)
        for item in items:
            yield item  # It is checked by the send, before its options are used here.
            draft = drafted(None, item.options, shared) if isinstance(item, Outgoing) else shared
            copies = routing.destinations(declarations, topic, draft)
            self._count += all(queue == topic for queue, _ in copies)

    def report(self, sent: Sent) -> None:
        """Warn if some matched nothing, and fail if all became dead letters for that reason."""
        if not self._count or not sent.sent:
            return
        topic = self._destination.name
        fate = "the topic drops those" if self._are_dropped else f"see `ferryq dead list {topic}`"
        problem = (
            f"{counted(self._count, 'message')} matched no subscription (a filter sees only "
            f"properties, and those from a table are text); {fate}"
        )
        if self._count == sent.sent + sent.duplicates and not self._are_dropped:
            raise FerryqError(problem)
        _warn(problem)


def _file_to_read(queue: str, file: str | None) -> str:
    """Refuse `send orders.csv`, which lacks its queue and would wait on standard input."""
    if file is None and extension(queue) in FORMATS and isfile(queue):
        raise ConfigError(
            f"{queue} is a file; name its queue first, as in `ferryq send QUEUE {queue}`"
        )
    return STANDARD if file is None else file


def _refuse_mistyped(queue: Queue) -> None:
    """Refuse an unknown subscription or broker entity, where no worker would look."""
    store = queue.app.store
    if "/" in queue.name:
        stored, topic = store.declarations(), queue.name.partition("/")[0]
        if stored[topic].is_topic and queue.name not in stored.declared:
            known = [name for name, it in stored.declared.items() if it.topic == topic]
            raise unknown("subscription", queue.name, known or [topic])
    if store.carrier:
        store.carrier.check_provisioned(queue.name)


def _property(written: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is text, unless it is a JSON number, boolean or quoted string."""
    key, equals, value = written.partition("=")
    if not key or not equals:
        raise ConfigError(f"write --property as KEY=VALUE, as in tier=paying, not {written!r:.60}")
    with suppress(ValueError):
        return key, msgspec.json.decode(value, type=int | float | bool | str)
    return key, value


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
