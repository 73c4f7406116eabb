"""A file's text, read once and in bounded pieces, with a look at its beginning."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, TextIO

from ferryq import limits
from ferryq.errors import InvalidMessage

Records = Iterator[tuple[int, Any]]

MAX_RECORD_BYTES = limits.BODY_BYTES
TOO_LARGE = "the record is over 16 MiB: split it, or send a reference to the data"
PIECE = 64 * 1024
BYTE_ORDER_MARK = "\ufeff"


class Text:
    def __init__(self, text: TextIO, name: str) -> None:
        self.name = name
        self.head = text.read(PIECE).removeprefix(BYTE_ORDER_MARK)
        self.read = text.read
        self._text = text

    def head_lines(self) -> list[str]:
        """The lines of the head, the last of which may be cut short."""
        return io.StringIO(self.head, newline="").readlines()

    def opening_lines(self) -> list[str]:
        """The first two lines that are not blank."""
        return [line for line in self.head_lines() if not line.isspace()][:2]

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line from the first, with its number and its ending."""
        read_line = partial(self._text.readline, MAX_RECORD_BYTES + len("\r\n"))
        *whole, last = self.head_lines() or [""]
        rest = read_line()
        if last.endswith("\n") or (last.endswith("\r") and rest != "\n"):
            whole += [last, rest]
        else:
            whole.append(last + rest)
        for number, line in enumerate(chain(whole, iter(read_line, "")), 1):
            if len(line) > PIECE and is_too_large(line.removesuffix("\n").removesuffix("\r")):
                raise self.error(number, TOO_LARGE)
            yield number, line

    def error(self, line: int, problem: str) -> InvalidMessage:
        return InvalidMessage(f"{self.name}, line {line}: {problem}")


def is_too_large(text: str) -> bool:
    return len(text) > MAX_RECORD_BYTES or len(text.encode()) > MAX_RECORD_BYTES
