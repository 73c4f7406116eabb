"""Settings. Each has one name and one check, whether it comes from code or from ferryq.toml."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ferryq import limits
from ferryq.durations import seconds
from ferryq.errors import ConfigError
from ferryq.policy import priority
from ferryq.policy.batching import ISOLATIONS
from ferryq.policy.throttle import Rate

FILE_NAME = "ferryq.toml"
Options = dict[str, Any]
Check = Callable[[Any, str], Any]


def unknown(what: str, name: object, valid: Iterable[str]) -> ConfigError:
    """An error that offers the nearest valid name."""
    from difflib import get_close_matches

    choices = list(valid)
    nearest = get_close_matches(str(name)[:100].lower(), choices, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {choices}"
    return ConfigError(f"unknown {what} {name!r:.60}; {advice}")


def _expect(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise ConfigError(f"{name} must be {expected}, not {value!r:.60}")


def _count(value: Any, name: str, most: int = 1_000_000) -> int:
    _expect(
        type(value) is int and 1 <= value <= most, name, f"an integer from 1 to {most:,}", value
    )
    return int(value)


def _period(value: Any, name: str) -> float:
    _expect(seconds(value, name) > 0, name, "longer than zero", value)
    return seconds(value, name)


def _flag(value: Any, name: str) -> bool:
    _expect(isinstance(value, bool), name, "true or false", value)
    return bool(value)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not a {type(value).__name__}")
    return value


def _table(value: Any, name: str) -> Mapping[Any, Any]:
    _expect(isinstance(value, Mapping), name, "a mapping", value)
    return dict(value)


def _list(value: Any, name: str) -> Iterable[Any]:
    _expect(
        isinstance(value, list | tuple | range) and bool(value), name, "a non-empty list", value
    )
    return value if isinstance(value, range) else list(value)  # A range may be too long to hold.


def _choice(*choices: str) -> Check:
    def check(value: Any, name: str) -> str:
        for choice in choices:
            if str(value).lower().replace("_", " ") == choice.replace("_", " "):
                return choice
        raise unknown(name, value, choices)

    return check


def _batch(value: Any, name: str) -> int | str:
    if isinstance(value, str) and not value.isdigit():
        return str(_choice("auto")(value, name))
    return _count(value, name, limits.BATCH)


def _priority_name(value: Any, name: str) -> str:
    written = str(value).strip().lower()
    if written.isalpha() and written not in priority.NAMED:
        raise unknown(f"priority in {name}:", value, priority.NAMED)
    return written if written in priority.NAMED else str(priority.level(value))


def _targets(value: Any, name: str) -> dict[str, float]:
    return {_priority_name(k, name): _period(v, name) for k, v in _table(value, name).items()}


def _priorities(value: Any, name: str) -> frozenset[int]:
    names = [_priority_name(each, name) for each in _list(value, name)]
    return frozenset().union(*map(priority.levels, names))


def _rate(value: Any, name: str) -> Rate:
    written = re.fullmatch(r"(\d+(?:\.\d+)?) ?/ ?(\d*)(ms|s|m|h|d)", str(value).strip().lower())
    if not written or not 0 < float(written[1]) < 1e12:
        raise ConfigError(f'{name} must look like "100/s", "20/m" or "5/10s", not {value!r:.60}')
    return Rate(_period((written[2] or "1") + written[3], name) / float(written[1]))


def _filter(value: Any, name: str) -> Any:
    from ferryq.policy import filters

    _expect(isinstance(value, str | Mapping), name, "SQL text or a mapping of properties", value)
    filters.check(value)
    return value if isinstance(value, str) else dict(value)


def _rules(value: Any, name: str) -> dict[str, int]:
    return {
        _filter(_text(rule, f"a key of {name}"), name): priority.level(_priority_name(level, name))
        for rule, level in _table(value, name).items()
    }


def _queue_names(value: Any, name: str) -> list[str]:
    return [_text(getattr(queue, "name", queue), name) for queue in _list(value, name)]


def _weights(value: Any, name: str) -> dict[str, float]:
    for weight in _table(value, name).values():
        _expect(type(weight) in (int, float) and 0 < weight < 1e9, name, "above zero", weight)
    return {_text(getattr(key, "name", key), name): float(value[key]) for key in value}


class Bounds(NamedTuple):
    least: int
    most: int


def bounds(value: Any, name: str) -> Bounds:
    """From one number, a pair, or text such as "2:8"."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,6}(:[0-9]{1,6})?", value):
        value = [int(part) for part in value.split(":")] if ":" in value else int(value)
    if not isinstance(value, list | tuple):
        return Bounds(_count(value, name), value)
    ordered = len(value) == 2 and type(value[0]) is int and 0 <= value[0] <= _count(value[1], name)
    _expect(ordered, name, "a number, or a minimum and a maximum in that order", value)
    return Bounds(*value)


def _levels(value: Any, name: str) -> dict[str, int]:
    levels = {_text(key, name): priority.level(it) for key, it in _table(value, name).items()}
    distinct = len(set(levels.values())) == len(levels) > 0
    _expect(distinct, name, 'like {"urgent": 50, "normal": 0}, each from its own priority', value)
    named = all(re.fullmatch("[a-z0-9]{1,20}", level) and level != "all" for level in levels)
    _expect(named, name, "named in up to 20 lower-case letters or digits, and not 'all'", value)
    return levels


def _receipt_window(value: Any, name: str) -> float:
    _expect(seconds(value, name) >= 3600, name, "an hour or more, to outlast redelivery", value)
    return seconds(value, name)


def _hours(value: Any, name: str) -> Any:
    from ferryq.policy.hours import Hours

    return Hours(_text(value, name))


QUEUE: dict[str, Check] = {
    "attempts": _count,
    "retry_delay": seconds,
    "lease": _period,
    "aging": _period,
    "targets": _targets,
    "rate": _rate,
    "priority_rules": _rules,
    "dedupe_window": seconds,
    "levels": _levels,
    "receipt_window": _receipt_window,
}
BATCHING: dict[str, Check] = {
    "batch": _batch,
    "timeout": _period,
    "concurrent": _flag,
    "isolation": _choice(*ISOLATIONS),
    "on_abort": _choice("singles", "isolate"),
}
POOL: dict[str, Check] = {
    "queues": _queue_names,
    "priorities": _priorities,
    "weights": _weights,
    "concurrency": bounds,
    "hours": _hours,
}
TOPIC: dict[str, Check] = {"unmatched": _choice("dead_letter", "drop"), "levels": _levels}
# A subscription has the levels of its topic.
SUBSCRIPTION = {name: QUEUE[name] for name in QUEUE if name != "levels"} | {"filter": _filter}
WORKER: dict[str, Check] = {"concurrency": bounds, "processes": bounds, "grace": seconds}


def checked(options: Mapping[str, Any], checks: Mapping[str, Check]) -> Options:
    """The options that were given, in the form that the rest of Ferryq uses."""
    for name in options.keys() - checks.keys():
        raise unknown("setting", name, checks)
    return {name: checks[name](value, name) for name, value in options.items() if value is not None}


def _section(checks: Mapping[str, Check]) -> Check:
    def check(value: Any, name: str) -> Options:
        try:
            return checked(_table(value, "it"), checks)
        except ConfigError as error:
            raise ConfigError(f"[{name}]: {error}") from None

    return check


def _sections(checks: Mapping[str, Check]) -> Check:
    return lambda value, name: {
        key: _section(checks)(section, f"{name}.{key!r:.60}".replace("'", ""))
        for key, section in _table(value, name).items()
    }


FILE: dict[str, Check] = {
    "database": _text,
    "listen_url": _text,
    "broker": _text,
    "worker": _section(WORKER),
    "queues": _sections(QUEUE | BATCHING),
    "pools": _sections(POOL),
}


@dataclass(frozen=True)
class ConfigFile:
    directory: Path = field(default_factory=Path)
    database: str | None = field(default=None, repr=False)
    listen_url: str | None = field(default=None, repr=False)
    broker: str | None = field(default=None, repr=False)
    worker: Options = field(default_factory=dict)
    queues: dict[str, Options] = field(default_factory=dict)
    pools: dict[str, Options] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        import tomllib

        try:
            settings = checked(tomllib.loads(path.read_text("utf-8-sig")), FILE)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None
        except UnicodeError:
            raise ConfigError(f"{path} is not UTF-8; save it in that encoding") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from None
        return cls(path.absolute().parent, **settings)
