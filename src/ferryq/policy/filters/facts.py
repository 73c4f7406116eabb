"""What a filter can see of a message, and the keys that it finds those things under."""

from collections.abc import Mapping
from typing import Any

from ferryq.errors import ConfigError

Facts = dict[str, Any]

# Property names are case-folded, so none can collide with these.
KIND = "Label"
ID = "MessageId"
SYSTEM_KEYS = {key.casefold(): key for key in (KIND, ID)}


def facts_of(properties: Mapping[str, Any] | None, kind: str | None, id: str | None) -> Facts:
    facts = {}
    if properties:
        for name, value in properties.items():
            facts[name.casefold()] = value
    if kind is not None:
        facts[KIND] = kind
    if id is not None:
        facts[ID] = id
    return facts


def key_of(name: str) -> str:
    """The key for a name that may begin with `user.` or `sys.`."""
    folded = name.casefold()
    if not folded.startswith("sys."):
        return folded.removeprefix("user.")
    if key := SYSTEM_KEYS.get(folded.removeprefix("sys.")):
        return key
    raise ConfigError(f"{name!r} is not a system property: use sys.Label or sys.MessageId")
