"""The files that commands read, and the options that say how."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, BinaryIO

import typer

from ferryq.cli.commands import Depends
from ferryq.cli.records import TableOptions, read_records
from ferryq.cli.records.text import Records
from ferryq.errors import ConfigError

STANDARD = "-"
"""The name of standard input or output."""

PropertyFieldOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A field to copy to the properties. Repeatable."),
]


@contextmanager
def opened(file: str) -> Iterator[tuple[BinaryIO, str]]:
    """Give a file or standard input, and what errors should call it."""
    if file == STANDARD:
        yield sys.stdin.buffer, "standard input"
        return
    with open(file, "rb") as stream:
        yield stream, file


def _reader(
    format: Annotated[
        str | None,
        typer.Option(
            metavar="jsonl|json|csv|tsv", help="By default the file's extension or content tells."
        ),
    ] = None,
    encoding: Annotated[
        str,
        typer.Option(
            metavar="NAME", show_default=False, help="If not UTF-8, as in cp1252 or utf-16."
        ),
    ] = "utf-8",
    header_line: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The line of a table's header.")
    ] = None,
    skip_lines: Annotated[
        list[str] | None,
        typer.Option(metavar="LINES", help="A table's rows to leave out, as in 2, 5-7 or 90-."),
    ] = None,
    keep_rows: Annotated[
        bool,
        typer.Option("--keep-rows", help="Send rows that look like units, totals or footnotes."),
    ] = False,
) -> Callable[..., Records]:
    table = TableOptions(header_line, _line_ranges(skip_lines), keep_rows)
    return partial(read_records, format=format, encoding=encoding, table=table)


Reader = Annotated[Callable[..., Records], Depends(_reader)]
"""`read_records`, with the options that the command was given."""


def _line_ranges(written: list[str] | None) -> tuple[range, ...]:
    ranges = []
    for part in ",".join(written).split(",") if written else ():
        lines = re.fullmatch(r" *([0-9]{1,18})(-([0-9]{0,18}))? *", part)
        if not lines or (lines[3] and int(lines[3]) < int(lines[1])):
            raise ConfigError(f"write --skip-lines as in 2 or 2,5-7 or 90-, not {part!r:.60}")
        first, dash, last = lines.groups()
        end = (last or sys.maxsize) if dash else first
        ranges.append(range(int(first), int(end) + 1))
    return tuple(ranges)
