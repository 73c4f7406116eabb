"""Operations on values. None is SQL's unknown, the answer to whatever makes no sense."""

import math
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ferryq.errors import ConfigError

MAX_JOINED_TEXT = 64 * 1024
INT64 = range(-(2**63), 2**63)


def family(value: object) -> type | None:
    """Values compare only within a family. Null, lists and objects have none."""
    if isinstance(value, str):
        return str
    if isinstance(value, bool):
        return bool
    return float if isinstance(value, (int, float)) else None


def _divide(left: float, right: float) -> float:
    if isinstance(left, int) and isinstance(right, int):
        quotient = abs(left) // abs(right)
        return quotient if (left < 0) == (right < 0) else -quotient
    return left / right


def _remainder(left: float, right: float) -> float:
    magnitude = abs(left) % abs(right)
    return -magnitude if left < 0 else magnitude


ARITHMETIC: dict[str, Callable[[Any, Any], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
}


def calculate(left: Any, symbol: str, right: Any) -> float | str | None:
    """C#'s arithmetic, except that overflow and division by zero are unknown."""
    if symbol == "+" and isinstance(left, str) and isinstance(right, str):
        return left + right if len(left) + len(right) <= MAX_JOINED_TEXT else None
    if family(left) is not float or family(right) is not float:
        return None
    try:
        result = ARITHMETIC[symbol](left, right)
    except ArithmeticError:
        return None
    in_range = result in INT64 if type(result) is int else math.isfinite(result)
    return result if in_range else None


@lru_cache(maxsize=256)
def like_pattern(pattern: str, escape: str | None) -> re.Pattern[str]:
    """A regular expression whose full match is that of a LIKE pattern."""
    if escape is not None and len(escape) != 1:
        raise ConfigError("ESCAPE takes one character, as in ESCAPE '!'")
    segments = [""]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if (escaped := next(characters, None)) is None:
                raise ConfigError("the LIKE pattern ends with its escape character: double it")
            segments[-1] += re.escape(escaped)
        elif character == "%":
            segments.append("")
        else:
            segments[-1] += "." if character == "_" else re.escape(character)
    first, *rest = segments
    # A middle segment's earliest match is always its best, so atomic groups never retry it.
    middle = "".join(f"(?>.*?{segment})" for segment in rest[:-1])
    last = f".*{rest[-1]}" if rest else ""
    return re.compile(first + middle + last, re.DOTALL)
