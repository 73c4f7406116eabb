"""A message on its way in: its options, and the checks that make it a draft."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from types import NoneType
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from ferryq import bodies, config, limits
from ferryq.durations import Duration, seconds
from ferryq.errors import InvalidMessage
from ferryq.policy.priority import ALL, Priority, level
from ferryq.storage.rows import Draft, with_extras


class SendOptions(TypedDict, total=False):
    priority: Priority | None
    kind: str | None
    properties: Mapping[str, Any] | None
    id: str | None
    delay: Duration | None
    ttl: Duration | None
    tenant: str | None
    order_key: str | None


class Outgoing:
    """An item for `send_many` whose own options override the shared ones."""

    __slots__ = ("body", "options")

    def __init__(self, body: Any, **options: Unpack[SendOptions]) -> None:
        self.body = body
        self.options = options

    def __repr__(self) -> str:
        return f"Outgoing({self.body!r}, **{self.options!r})"


def _name(value: Any, option: str) -> str:
    return limits.checked_name(value, option, InvalidMessage)


def _properties(value: Any, option: str) -> bytes | None:
    if not isinstance(value, Mapping):
        raise InvalidMessage(f"properties must be a mapping, not a {type(value).__name__}")
    if Decimal in map(type, value.values()):
        raise InvalidMessage(
            "a Decimal property would travel as text, which no filter compares with a number; "
            "give an int or a float for filters, or a str to keep every digit"
        )
    encoded = bodies.encode(value, "the properties", limits.PROPERTIES_BYTES)
    return b'{"properties":%b}' % encoded if value else None


def _priority(value: Any, option: str) -> int:
    return value if type(value) is int and value in ALL else level(value, InvalidMessage)


# For each option: the draft's field, and what checks it.
_CHECKS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "priority": ("priority", _priority),
    "properties": ("extras", _properties),
    **{name: (name, lambda v, name: seconds(v, name, InvalidMessage)) for name in ("delay", "ttl")},
    **{name: (name, _name) for name in ("kind", "id", "tenant", "order_key")},
}
BLANK = Draft(b"")


def with_options(draft: Draft, options: Mapping[str, Any]) -> Draft:
    """Change `draft` in place."""
    for option, value in options.items():
        if option not in _CHECKS:
            raise InvalidMessage(str(config.unknown("option", option, _CHECKS)))
        if value is not None:
            field, check = _CHECKS[option]
            setattr(draft, field, check(value, option))
    if draft.ttl is not None and draft.delay is not None and draft.delay >= draft.ttl:
        raise InvalidMessage("ttl counts from the send, so it must be longer than delay")
    return draft


def drafted(body: Any, options: Mapping[str, Any], shared: Draft = BLANK) -> Draft:
    if type(body) is Outgoing:
        raise InvalidMessage("Outgoing is for send_many; give send the body and its options")
    is_raw = isinstance(body, bodies.RAW)
    draft = replace(shared, body=bodies.raw(body) if is_raw else bodies.encode(body))
    if options:
        with_options(draft, options)
    return with_extras(draft, raw=True) if is_raw else draft


def all_drafted(items: Iterable[Any], shared: Draft) -> Iterator[Draft]:
    if shared.id is not None:
        raise InvalidMessage(
            "one id for all would make every message after the first a duplicate; "
            "give each its own with ferryq.Outgoing(body, id=...)"
        )
    if isinstance(items, (str, Mapping, int, float, NoneType, *bodies.RAW)):
        raise InvalidMessage(
            f"send_many takes an iterable of bodies, not one {type(items).__name__}; use send"
        )
    encode = bodies.encode
    for number, item in enumerate(items, 1):
        try:
            if type(item) is dict:  # the usual body, with nothing to check but its JSON
                yield replace(shared, body=encode(item))
            elif type(item) is Outgoing:
                yield drafted(item.body, item.options, shared)
            else:
                yield drafted(item, {}, shared)
        except InvalidMessage as error:
            raise RefusedItem(number, str(error)) from None


class RefusedItem(InvalidMessage):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number, self.reason = number, reason

    def __str__(self) -> str:
        return f"item {self.number}: {self.reason}"
