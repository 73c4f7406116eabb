"""Records from CSV and TSV: each row as a dict of text under the header's names."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ferryq.cli.records.layout import NUMBER, Layout, find_layout
from ferryq.cli.records.text import BYTE_ORDER_MARK, MAX_RECORD_BYTES, Records, Text

SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)
TOTAL_LABELS = frozenset({"Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum"})

log = logging.getLogger("ferryq")


def read_table(source: Text, separators: str, expect_field: str | None) -> Records:
    csv.field_size_limit(MAX_RECORD_BYTES)
    layout = _layout(source, separators, expect_field)
    if layout.rival_line:
        raise source.error(
            layout.header_line,
            f"this or line {layout.rival_line} may be the header: "
            "remove this line if it is a title, or else the empty row under it",
        )
    rows = _rows(source, layout)
    header_line, header = next(rows, (1, []))
    names = _column_names(header, source, header_line)
    if layout.titled:
        log.warning("%r: line %d is read as the header, under a title", source.name, header_line)
    width, all_named = len(names), all(names)
    for line, cells in rows:
        if cells == header and width > 1:
            raise source.error(line, f"this repeats the header on line {header_line}: remove it")
        if cells[0].startswith(BYTE_ORDER_MARK):
            raise source.error(line, "another file begins here: send each by itself")
        if cells[0] in TOTAL_LABELS and _holds_only_sums(cells[1:]):
            raise source.error(line, "this is a row of totals, not a record: remove it")
        if len(cells) == width and all_named:
            yield line, dict(zip(names, cells, strict=False))
        elif problem := _misfit(cells, names, header_line):
            raise source.error(line, problem)
        else:
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _layout(source: Text, separators: str, expect_field: str | None) -> Layout:
    lines = source.head_lines()
    if lines and (declared := SEPARATOR_LINE.fullmatch(lines[0])):
        return find_layout(["\n", *lines[1:]], declared[1], expect_field)
    return find_layout(lines, separators, expect_field)


def _rows(source: Text, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, from the header on, each with the line that it starts on."""
    start, size = layout.header_line, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in islice(source.lines(), layout.header_line - 1, None):
            size += len(line) if line.isascii() else len(line.encode())
            if size > MAX_RECORD_BYTES:
                raise source.error(start, "the row is over 16 MiB: close its quote, or split it")
            yield line

    reader = csv.reader(
        lines(), delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, size = layout.header_line + reader.line_num, 0
    except csv.Error:
        raise source.error(
            start,
            'a quote is not closed at the end of its value: close it, and write " inside as ""',
        ) from None


def _column_names(header: list[str], source: Text, line: int) -> list[str]:
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    if names and NUMBER.fullmatch(names[0]):
        raise source.error(
            line, f"{names[0][:60]!r} is data, not a column's name: add a header row"
        )
    for name, count in Counter(names).items():
        if name and count > 1:
            raise source.error(line, f"{count} columns are named {name[:60]!r}: rename them")
    return names


def _holds_only_sums(cells: list[str]) -> bool:
    return "" in cells and any(cells) and all(NUMBER.fullmatch(cell) for cell in cells if cell)


def _misfit(cells: list[str], names: list[str], header_line: int) -> str | None:
    counts = f"the header on line {header_line} has {len(names)} columns, this row {len(cells)}"
    if len(cells) < len(names):
        return f"{counts}: add the missing values, even if empty, or remove the row"
    if any(map(str.strip, cells[len(names) :])):
        return (
            f"{counts}: quote any value that holds the separator, name every column, "
            f"or remove line {header_line} if it is a title"
        )
    for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if not name and cell.strip():
            return f"column {column} has a value but no name: name it on line {header_line}"
    return None
