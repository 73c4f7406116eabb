"""Choosing the reader for a file."""

import io
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

from ferryq.cli.records.json_text import is_json, read_json, read_json_lines
from ferryq.cli.records.tables import read_table
from ferryq.cli.records.text import Text
from ferryq.errors import ConfigError, InvalidMessage

FORMATS = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json", "csv": "csv", "tsv": "tsv"}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
ENCODING_FIX = "save it as UTF-8 text, or name its encoding, as in --encoding cp1252 or utf-16"


def read_records(
    stream: BinaryIO,
    *,
    name: str,
    format: str | None = None,
    encoding: str = "utf-8-sig",
    expect_field: str | None = None,
) -> Iterator[tuple[int, Any]]:
    """Yield each record's first line number and its body. The stream is left open.

    The format is the one given, else the name's extension, else what the content looks like.
    `expect_field` is a column that a table should have, which tells its header from a title.
    """
    if format and format.lower() not in FORMATS:
        raise ConfigError(f"unknown format {format!r}: use jsonl, json, csv or tsv")
    if PurePath(name).suffix.lower() in WORKBOOKS and not format:
        raise InvalidMessage(f"{name} is a workbook, not text: save its sheet as CSV")
    try:
        text = io.TextIOWrapper(stream, encoding=encoding, newline="")
    except LookupError:
        raise ConfigError(
            f"unknown encoding {encoding!r}: give --encoding a name such as utf-8 or cp1252"
        ) from None
    try:
        source = Text(text, name)
        if "\0" in source.head:
            raise InvalidMessage(f"{name} holds NUL characters, so it is not text: {ENCODING_FIX}")
        match FORMATS[format.lower()] if format else _format_of(source):
            case "jsonl":
                yield from read_json_lines(source)
            case "json":
                yield from read_json(source)
            case table:
                yield from read_table(source, "\t" if table == "tsv" else "\t;,|", expect_field)
    except UnicodeError:
        shown = encoding.removesuffix("-sig")
        raise InvalidMessage(f"{name} is not {shown} text: {ENCODING_FIX}") from None
    finally:
        if not stream.closed:
            text.detach()


def _format_of(source: Text) -> str:
    """The extension's format, unless the content is plainly that of its sibling."""
    lines = source.opening_lines()
    named = FORMATS.get(PurePath(source.name).suffix[1:].lower())
    if named == "tsv" and lines and "\t" not in source.head and set(lines[0]) & set(",;"):
        return "csv"
    if named == "jsonl" and len(lines) > 1 and not is_json(lines[0]):
        return "json"
    return named or _format_by_content(source, lines)


def _format_by_content(source: Text, lines: list[str]) -> str:
    start = source.head.lstrip()
    if not start or start.startswith(("{", "[")):
        return "json"
    if not all(map(is_json, lines)):
        return "csv"
    if all(line.lstrip().startswith('"') for line in lines):
        raise InvalidMessage(
            f"{source.name} could be JSON strings or one CSV column: say --format jsonl or csv"
        )
    return "csv" if start.startswith('"') else "jsonl"
