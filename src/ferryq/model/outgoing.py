"""A message on its way in: its options, and the checks that make it a draft."""

import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any, Generic, TypedDict, Unpack

from msgspec.structs import replace

from ferryq.errors import InvalidMessage
from ferryq.model import bodies, limits, settings
from ferryq.model.durations import LONGEST, Duration, seconds
from ferryq.model.generics import Body
from ferryq.model.groups import NamedGroup
from ferryq.model.priority import ALL, Priority, level
from ferryq.model.rows import DEBOUNCED, TTL_TOO_SHORT, Draft, given_keys, with_extras


class SendOptions(TypedDict, total=False):
    """The keyword arguments of a send."""

    priority: Priority | None
    """From -100 to 100, or "low", "normal" or "high". Higher runs first."""
    kind: str | None
    """A name that picks among the queue's handlers."""
    properties: Mapping[str, Any] | None
    """A JSON mapping, for filters, priority rules and the handler."""
    id: str | None
    """The sender's own id. A repeat of it within the queue's `dedupe_window` is dropped."""
    delay: Duration | None
    """How long until the message is ready."""
    at: datetime | None
    """When the message is ready, in place of `delay`. It needs a time zone. A past time is now."""
    ttl: Duration | None
    """How long after the send it becomes a dead letter, if it has not started."""
    tenant: str | None
    """Whom it is sent for. Tenants take turns."""
    order_key: str | None
    """A key whose messages are handled one at a time, in the order of sending."""
    debounce: str | None
    """A key whose waiting message this one replaces, up to ten delays from the first."""
    group: NamedGroup | str | None
    """The group that the message is a member of, or its id."""
    after: NamedGroup | str | None
    """A group, or its id, whose members must all have ended before the message is ready."""


class Outgoing(Generic[Body]):
    """An item for `send_many` whose own options override the shared ones."""

    __slots__ = ("body", "options")

    def __init__(self, body: Body, **options: Unpack[SendOptions]) -> None:
        self.body = body
        """The message's body."""
        self.options = options
        """The options that it was given."""

    def __repr__(self) -> str:
        return f"Outgoing({self.body!r}, **{self.options!r})"


def _name(value: Any, option: str) -> str:
    if type(value) is str and 0 < len(value) <= limits.NAME_CHARACTERS and value.isprintable():
        return value
    return limits.checked_name(value, option, InvalidMessage)


def packed_properties(value: Any, option: str) -> bytes | None:
    """Check a message's properties, and encode them as its extras."""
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


def _at(value: Any, option: str) -> float:
    if not isinstance(value, datetime):
        raise InvalidMessage(f"at must be a datetime, not {value!r:.60}; a duration goes in delay")
    if value.utcoffset() is None:
        raise InvalidMessage(
            f"at must have a time zone, and {value} has none; give it one, as in "
            "datetime(..., tzinfo=UTC), or call its astimezone() if it is local time"
        )
    if (timestamp := value.timestamp()) > time.time() + LONGEST:
        raise InvalidMessage(f"at must be at most 1,000 years from now, not {value}")
    return timestamp


def _order_key(value: Any, option: str) -> str:
    if (key := _name(value, option)).startswith(DEBOUNCED):
        raise InvalidMessage(f"order_key cannot start with {DEBOUNCED!r}; choose another")
    return key


def checked_group(value: Any, option: str) -> str:
    """Give the id of a group that is given as itself or by its id."""
    if not isinstance(value, NamedGroup | str):
        raise InvalidMessage(f"{option} must be an app.group() or a string, not {value!r:.60}")
    return _name(value.id if isinstance(value, NamedGroup) else value, option)


# For each option: the draft's field, and what checks it.
_CHECKS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "priority": ("priority", _priority),
    "properties": ("extras", packed_properties),
    **{name: (name, lambda v, name: seconds(v, name, InvalidMessage)) for name in ("delay", "ttl")},
    **{name: (name, _name) for name in ("kind", "id", "tenant")},
    "at": ("at", _at),
    "order_key": ("order_key", _order_key),
    "debounce": ("order_key", lambda value, option: DEBOUNCED + _name(value, option)),
    "group": ("group", checked_group),
    "after": ("after_group", checked_group),
}
BLANK = Draft(b"")
USUAL_BODIES = frozenset({dict, list, str, int})
"""These have nothing to check but their JSON."""


def with_options(draft: Draft, options: Mapping[str, Any]) -> Draft:
    """Check a send's options, and set them on `draft` in place."""
    shared_key = draft.order_key
    for option, value in options.items():
        if option not in _CHECKS:
            raise InvalidMessage(str(settings.unknown("option", option, _CHECKS)))
        if value is not None:
            field, check = _CHECKS[option]
            setattr(draft, field, check(value, option))
    if draft.delay is not None:
        if draft.ttl is not None and draft.delay >= draft.ttl:
            raise InvalidMessage(TTL_TOO_SHORT)
        if draft.at is not None:
            _choose_time(draft, options)
    if shared_key or "debounce" in options:
        _check_keys(shared_key, options)
    return _in_groups(draft) if draft.group or draft.after_group else draft


def _choose_time(draft: Draft, options: Mapping[str, Any]) -> None:
    """Let an item's own `at` override a shared `delay`, and the other way round."""
    if options.get("at") is None:
        draft.at = None
    elif options.get("delay") is None:
        draft.delay = None
    else:
        raise InvalidMessage("at and delay both say when the message is ready; give only one")


def _check_keys(shared_key: str | None, options: Mapping[str, Any]) -> None:
    order_key, debounce = given_keys(shared_key)
    if (order_key or options.get("order_key")) and (debounce or options.get("debounce")):
        raise InvalidMessage(
            "a debounce key already runs its messages one at a time, so it takes no order_key; "
            "give only one"
        )


def _in_groups(draft: Draft) -> Draft:
    if draft.after_group and draft.order_key:
        raise InvalidMessage(
            "a message can wait for a group or for its key, not both; "
            "send it with after, or with order_key or debounce"
        )
    if draft.group == draft.after_group:
        raise InvalidMessage(
            "a message sent after its own group would wait for itself; give it another group"
        )
    return with_extras(draft, group=draft.group, awaits=draft.after_group)


def drafted(body: Any, options: Mapping[str, Any], shared: Draft = BLANK) -> Draft:
    """Check and encode one message, on top of the options that it shares with others."""
    if type(body) in USUAL_BODIES:
        draft = replace(shared, body=bodies.encode(body))
        return with_options(draft, options) if options else draft
    if type(body) is Outgoing:
        raise InvalidMessage("Outgoing is for send_many; give send the body and its options")
    is_raw = isinstance(body, bodies.RAW)
    draft = replace(shared, body=bodies.raw(body) if is_raw else bodies.encode(body))
    with_options(draft, options)
    return with_extras(draft, raw=True) if is_raw else draft


def all_drafted(items: Iterable[Any], shared: Draft) -> Iterator[Draft]:
    """Check and encode the items of a `send_many`, one at a time."""
    if shared.id is not None:
        raise InvalidMessage(
            "one id for all would make every message after the first a duplicate; "
            "give each its own with ferryq.Outgoing(body, id=...)"
        )
    if isinstance(items, (str, Mapping, int, float, NoneType, *bodies.RAW)):
        raise InvalidMessage(
            f"send_many takes an iterable of bodies, not one {type(items).__name__}; use send"
        )
    if isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
        raise InvalidMessage(
            "the bodies cannot come from an asynchronous iterable; "
            "collect them first, as in [body async for body in bodies]"
        )
    encode = bodies.encode
    for number, item in enumerate(items, 1):
        try:
            if type(item) in USUAL_BODIES:
                yield replace(shared, body=encode(item))
            elif type(item) is Outgoing:
                yield drafted(item.body, item.options, shared)
            else:
                yield drafted(item, {}, shared)
        except InvalidMessage as error:
            raise RefusedItem(number, str(error)) from None


class RefusedItem(InvalidMessage):
    """One item of a `send_many` was refused. Its number counts from one."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number, self.reason = number, reason

    def __str__(self) -> str:
        return f"item {self.number}: {self.reason}"
