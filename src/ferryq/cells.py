"""Reading a table's cells as typed fields, where JSON's own spelling is too strict."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import isfinite
from typing import Any

import msgspec


def accepted_by(decode: Callable[[bytes], Any], body_type: Any) -> Callable[[bytes], Any]:
    """`decode`, but also of numbers like "007" or " .5", and of empty cells in optional fields."""
    fields = cache(lambda: getattr(msgspec.inspect.type_info(body_type), "fields", ()))

    def decode_leniently(body: bytes) -> Any:
        try:
            return decode(body)
        except msgspec.ValidationError:
            if not isinstance(record := msgspec.json.decode(body), dict):
                raise
        for field in fields():
            if isinstance(cell := record.get(field.encode_name), str):
                record[field.encode_name] = _value(cell, field.type)
        return decode(msgspec.json.encode(record))

    return decode_leniently


def _value(cell: str, field_type: Any) -> Any:
    kinds = msgspec.inspect
    options = set(map(type, getattr(field_type, "types", [field_type])))
    if options & {kinds.StrType, kinds.AnyType}:
        return cell
    if not cell.strip() and kinds.NoneType in options:
        return None
    for kind, read in ((kinds.IntType, int), (kinds.FloatType, float)):
        with suppress(ValueError, OverflowError):
            if kind in options and isfinite(number := read(cell)):
                return number
    return cell
