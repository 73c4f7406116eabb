"""Expressions that give a value, as closures over a message's facts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ferryq.errors import ConfigError
from ferryq.policy.filters.facts import Facts, key_of
from ferryq.policy.filters.values import calculate


@dataclass(frozen=True)
class Constant:
    value: Any

    def read(self, facts: Facts) -> Any:
        return self.value


@dataclass(frozen=True)
class Property:
    key: str

    def read(self, facts: Facts) -> Any:
        return facts.get(self.key)


@dataclass(frozen=True)
class Computed:
    read: Callable[[Facts], Any]


Expression = Constant | Property | Computed


def arithmetic(first: Expression, steps: Sequence[tuple[str, Expression]]) -> Expression:
    """A chain such as `a + b - c`, worked from the left."""

    def read(facts: Facts) -> Any:
        result = first.read(facts)
        for symbol, operand in steps:
            result = calculate(result, symbol, operand.read(facts))
        return result

    if isinstance(first, Constant) and all(isinstance(step, Constant) for _, step in steps):
        return Constant(read({}))
    return Computed(read)


def property_named(name: Expression) -> Expression:
    if isinstance(name, Constant) and isinstance(name.value, str):
        return Property(key_of(name.value))

    def read(facts: Facts) -> Any:
        text = name.read(facts)
        try:
            return facts.get(key_of(text)) if isinstance(text, str) else None
        except ConfigError:
            return None

    return Computed(read)
