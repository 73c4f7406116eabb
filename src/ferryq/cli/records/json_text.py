"""Records from JSON: one a line, the items of an array, or values spread over several lines."""

import json
import math
import re
from typing import Any

import msgspec

from ferryq.cli.records.text import (
    MAX_RECORD_BYTES,
    PIECE,
    TOO_LARGE,
    Records,
    Text,
    is_too_large,
)
from ferryq.limits import NESTING

TOO_DEEP = f"the record is nested more than {NESTING} deep: flatten it"
NOT_BLANK = re.compile(r"[^ \t\r\n]")
# A value that ends or fails this near the end of the buffer may only have been cut short.
LONGEST_TOKEN = 16


def read_json_lines(source: Text) -> Records:
    for number, line in source.lines():
        if line and not line.isspace():
            yield number, _decode(line, source, number)


def read_json(source: Text) -> Records:
    opening = source.opening_lines()
    if len(opening) > 1 and is_json(opening[0]):
        yield from read_json_lines(source)
        return
    scanner = _Scanner(source)
    if scanner.take("["):
        yield from _items(scanner)
    else:
        while scanner.peek():
            yield scanner.record()


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _items(scanner: "_Scanner") -> Records:
    if scanner.peek() != "]":
        yield scanner.record()
        while scanner.take(","):
            if scanner.peek() == "]":
                raise scanner.error("the array ends with a comma: remove it")
            yield scanner.record()
    if not scanner.take("]"):
        raise scanner.error("the array needs a comma here, or its closing ]")
    if scanner.peek():
        raise scanner.error("text follows the array: remove it, or say --format jsonl")


def _finite_float(text: str) -> float:
    number = float(text)
    underflowed = not number and text.lower().partition("e")[0].strip("-0.")
    if underflowed or math.isinf(number):
        raise ValueError("Number out of range")
    return number


_decode_json = msgspec.json.Decoder(float_hook=_finite_float).decode


def _decode(text: str, source: Text, line: int) -> Any:
    try:
        body = _decode_json(text)
    except RecursionError:
        raise source.error(line, TOO_DEEP) from None
    except msgspec.ValidationError:
        raise source.error(line, "a number is out of range: put it in quotes") from None
    except msgspec.DecodeError as error:
        raise source.error(line, _explain(text, error)) from None
    could_be_deep = len(text) > 2 * NESTING and text.count("[") + text.count("{") > NESTING
    if could_be_deep and _is_too_deep(body):
        raise source.error(line, TOO_DEEP)
    return body


def _explain(text: str, error: msgspec.DecodeError) -> str:
    if constant := re.search(r"(?:^|[:,\[])\s*(NaN|-?Infinity)\b", text):
        return f"JSON has no {constant[1]}: write null, or put it in quotes"
    return _not_json(str(error).removeprefix("JSON is malformed: "))


def _not_json(cause: str) -> str:
    return f"this is not valid JSON ({cause}): correct it, or name another --format"


def _is_too_deep(body: Any) -> bool:
    level: list[Any] = [[body]]
    for _ in range(NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)


class _Scanner:
    """Walks JSON text of any length, holding little more than one value at a time."""

    # msgspec cannot say where a value ends. This can, and its hooks keep nothing that it parses.
    _skip = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len).raw_decode

    def __init__(self, source: Text) -> None:
        self._source = source
        self._buffer = source.head
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Pass any blanks and return the next character, or nothing at the end."""
        while not (found := NOT_BLANK.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, punctuation: str) -> bool:
        taken = self.peek() == punctuation
        self._position += taken
        return taken

    def record(self) -> tuple[int, Any]:
        self.peek()
        end = self._end_of_value()
        line, text = self._line, self._buffer[self._position : end]
        if len(text) > PIECE and is_too_large(text):
            raise self.error(TOO_LARGE)
        self._move_to(end)
        return line, _decode(text, self._source, line)

    def error(self, problem: str) -> Exception:
        return self._source.error(self._line, problem)

    def _end_of_value(self) -> int:
        while True:
            if self._holds_a_long_fragment() and self._read_more():
                continue
            settled = len(self._buffer) - LONGEST_TOKEN
            try:
                _, end = self._skip(self._buffer, self._position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.pos >= settled or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    line = self._line + self._buffer.count("\n", self._position, error.pos)
                    cause = f"{error.msg.removesuffix(' at')} at line {line}"
                    raise self.error(_not_json(cause)) from None
            else:
                if end < settled or not self._read_more():
                    return end

    def _holds_a_long_fragment(self) -> bool:
        """Checked without parsing, so that an oversized value is never built in memory."""
        if self._position or len(self._buffer) <= 2 * PIECE:
            return False
        try:
            msgspec.json.decode(self._buffer, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError) as error:
            return "truncated" in str(error)
        return False

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        room = MAX_RECORD_BYTES + 2 * LONGEST_TOKEN - held
        if room <= 0:
            raise self.error(TOO_LARGE)
        # Growing fourfold keeps the rescanning of a long value in proportion to its length.
        more = self._source.read(min(max(PIECE, 3 * held), room))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        if position != self._position:
            self._line += self._buffer.count("\n", self._position, position)
            self._position = position
