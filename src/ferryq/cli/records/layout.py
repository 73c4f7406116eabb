"""Finding a table's separator and header from its first rows."""

import csv
import re
from typing import NamedTuple

from ferryq.cli.records.fields import same_name

SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
MAX_BARE_TITLES = 2
DATE = re.compile(r"\s*\d{1,4}([-./])\d{1,2}\1\d{1,4}([ T][\d:]+)?\s*")
ADDRESS = re.compile(r"\s*[^\s@]+@[\w-]+\.\S+\s*")
NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,:/ -]*")


class Layout(NamedTuple):
    separator: str
    header_line: int
    spaced: bool = False
    titled: bool = False
    rival_line: int | None = None
    """A later line that may as well be the header."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    filled: int
    follows_gap: bool


def find_layout(lines: list[str], separators: str, expect_field: str | None) -> Layout:
    """The most convincing reading of these lines. In a tie, the earlier separator wins."""
    readings = [_reading(lines, separator, expect_field) for separator in separators]
    (has_columns, *_), layout = max(readings, key=lambda reading: reading[0])
    if not has_columns and "," in separators:
        return layout._replace(separator=",")
    return layout


def _reading(
    lines: list[str], separator: str, expect_field: str | None
) -> tuple[tuple[float, ...], Layout]:
    rows = _sample(lines, separator)
    if not rows:
        return (False,), Layout(separator, 1)
    index = _header_index(rows, expect_field)
    header = rows[index]
    merit = (
        len(header.cells) > 1,
        _names(header, expect_field),
        _agreement(rows[index : index + 2]),
        -index,
        _agreement(rows[index:]),
    )
    spaced = all(map(_is_spaced, rows[index : index + 2]))
    rival = rows[1].line if not index and _may_follow_a_title(rows[1:]) else None
    return merit, Layout(separator, header.line, spaced, index > 0, rival)


def _sample(lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator)
    rows: list[_Row] = []
    line, follows_gap = 1, False
    for cells in reader:
        if filled := sum(bool(cell.strip()) for cell in cells):
            rows.append(_Row(line, cells, filled, follows_gap))
            if len(rows) == SAMPLE_ROWS:
                break
        line, follows_gap = reader.line_num + 1, not filled
    return rows


def _header_index(rows: list[_Row], expect_field: str | None) -> int:
    """The first row is the header, unless a fuller one shows those above it to be titles."""
    fullest = 0
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if _names(row, expect_field) and (fullest == 1 or row.filled > fullest or row.follows_gap):
            return index
        above = rows[:index]
        if above and (row.filled > fullest or _is_set_apart(row, above)):
            under_titles = row.follows_gap or (fullest == 1 and not _is_column(above, rows[index:]))
            if under_titles and _reads_as_header(row) and _agreement(rows[index:]) >= 0.5:
                return index
        fullest = max(fullest, row.filled)
    return 0


def _is_set_apart(row: _Row, above: list[_Row]) -> bool:
    """The commas of a sentence, or a date beside it, make a title look as full as a header."""
    under_table = len(above) > 1 and all(each.filled == row.filled for each in above)
    under_prose = all(map(_is_spaced, above)) and not _is_spaced(row) and not under_table
    under_date = len(above) == 1 and bool(DATE.fullmatch(above[0].cells[-1]))
    return row.follows_gap and _all_words(row) and (under_prose or under_date)


def _may_follow_a_title(rows: list[_Row]) -> bool:
    """Under the first row, one gap, and then words over a column of numbers."""
    if len(rows) < 2 or not rows[0].follows_gap or rows[1].follows_gap:
        return False
    first, *body = rows
    columns = zip(*(row.cells for row in body), strict=False)
    is_full = first.filled == len(first.cells)
    return is_full and _all_words(first) and any(all(map(NUMBER.fullmatch, it)) for it in columns)


def _is_column(above: list[_Row], below: list[_Row]) -> bool:
    """Many bare lines, and then only words: a list of names, some of which have a comma."""
    values = {cell for row in (*above[1:], *below[1:]) for cell in row.cells}
    recurs = len(above) > 1 and not values.isdisjoint(filter(None, below[0].cells))
    are_bare = all(len(row.cells) == 1 for row in above)
    return are_bare and (len(above) > MAX_BARE_TITLES or recurs) and all(map(_all_words, below))


def _reads_as_header(row: _Row) -> bool:
    """Not so `tea,2` or `Smith, Ann`, which are more likely values with a stray comma."""
    if any(map(ADDRESS.fullmatch, row.cells)):
        return False
    if row.follows_gap:
        return not NUMBER.fullmatch(row.cells[0])
    return not _is_spaced(row) and _all_words(row)


def _all_words(row: _Row) -> bool:
    return not any(map(NUMBER.fullmatch, row.cells))


def _is_spaced(row: _Row) -> bool:
    """Whether a space follows the separator, as when a person types the row."""
    first, *rest = row.cells
    return bool(rest) and first == first.strip() and rest[0].startswith(" ")


def _names(row: _Row, field: str | None) -> bool:
    return field is not None and any(same_name(cell, field) for cell in row.cells)


def _agreement(table: list[_Row]) -> float:
    """The share of the rows under a header that fit it."""
    header, *body = table
    fitting = sum(
        row.filled <= len(header.cells) and len(row.cells) >= header.filled for row in body
    )
    return fitting / len(body) if body else 0
