"""A task's parameters as the type of a message's body, and its function as a handler.

The body is a JSON object of the arguments by name. One that was left out is not sent, so it takes
the default that the worker's code has.
"""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple

from ferryq.errors import ConfigError, InvalidMessage
from ferryq.message import Message
from ferryq.model import bodies, validation
from ferryq.model.outgoing import SendOptions
from ferryq.runtime.annotations import is_async, is_generator, name_of, resolved, signature

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

running_message: ContextVar[Message[Any] | None] = ContextVar("ferryq_message", default=None)
"""It is never reset, since each call of a handler has a context of its own."""


def _starts_with_tx(parameters: list[Parameter]) -> bool:
    """A later `tx` with no annotation is taken for a handler's order, and not for an argument."""
    misplaced = any(it.name == "tx" and it.annotation is it.empty for it in parameters[1:])
    return bool(parameters) and parameters[0].kind in POSITIONAL and not misplaced


class TaskSignature:
    """What a task takes and returns. Its annotations are resolved when they are first needed."""

    def __init__(
        self, function: Callable[..., Any], takes_tx: bool, local_names: Mapping[str, Any]
    ) -> None:
        self._function, self._name, self._local_names = function, name_of(function), local_names
        if is_generator(function):
            raise ConfigError(f"{self._name} has a `yield`, so calling it would not do its work")
        whole = signature(function)
        parameters = list(whole.parameters.values())
        if takes_tx and not _starts_with_tx(parameters):
            raise ConfigError(f"{self._name} must take tx first, and then its own arguments")
        self._tx = parameters.pop(0) if takes_tx else None
        self._signature = whole.replace(parameters=parameters)
        self._names = [it.name for it in parameters]
        self._all_positional = all(it.kind in POSITIONAL for it in parameters)

    # Types

    @cached_property
    def body_type(self) -> type[msgspec.Struct]:
        """A struct with a field for each parameter."""
        fields = [self._field(it) for it in self._signature.parameters.values()]
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)

    @property
    def tx_type(self) -> Any:
        """What a transacted task annotates its `tx` as."""
        return self._resolved(self._tx.annotation) if self._tx else Any

    def _field(self, parameter: Parameter) -> tuple[str, Any, Any]:
        name, hint = parameter.name, self._resolved(parameter.annotation)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return name, tuple[hint, ...], ()  # type: ignore[valid-type]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return name, dict[str, hint], {}  # type: ignore[valid-type]
        if parameter.default is Parameter.empty:
            return name, hint, msgspec.NODEFAULT
        return name, hint, msgspec.field(default_factory=lambda: parameter.default)

    def _resolved(self, written: Any) -> Any:
        return resolved(self._function, written, self._local_names)

    # Sending

    @cached_property
    def _check(self) -> bodies.Decode:
        try:
            return validation.decoder(self.body_type, exact=True)
        except (TypeError, NameError) as error:
            raise ConfigError(f"{self._name} has a parameter that is not JSON: {error}") from None

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """Give the body for a call, if the worker will be able to make that call."""
        check, given = self._check, self._by_name(args, kwargs)

        def restore(encoded: bytes) -> dict[str, Any]:
            return {name: it for name, it in asdict(check(encoded)).items() if name in given}

        body = bodies.encode_as(given, restore, f"the call of {self._name}")
        try:
            check(body)
        except ValueError as error:
            raise InvalidMessage(f"{self._name} cannot take these arguments: {error}") from None
        return body

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self._all_positional and not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))  # Binding takes several times as long.
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            problem = f"{self._name} cannot take these arguments: {error}"
            for option in kwargs.keys() - self._names:
                if option == "tx" or option in SendOptions.__annotations__:
                    problem += f"; write {self._name}.using({option}=...).enqueue(...)"
                    break
            raise InvalidMessage(problem) from None

    @cached_property
    def decode_result(self) -> bodies.Decode:
        """Gives a result the declared type or, if it is not of that type, JSON's plain types."""
        hint = self._resolved(self._signature.return_annotation)
        try:
            typed = validation.decoder(hint, exact=True)
        except TypeError:
            return bodies.decode

        def decode(encoded: bytes) -> Any:
            try:
                return typed(encoded)
            except ValueError:
                return bodies.decode(encoded)

        return decode

    # Running

    def as_handler(self) -> Callable[..., Any]:
        """Make a handler of `(message)` or `(message, tx)` that calls the function."""
        function = self._function if self._all_positional else self._call_by_name
        enter = running_message.set

        def plain(message: Message[Any]) -> Any:
            enter(message)
            return function(*astuple(message.body))

        def transacted(message: Message[Any], tx: Any) -> Any:
            enter(message)
            return function(tx, *astuple(message.body))

        call: Callable[..., Any] = transacted if self._tx else plain

        async def awaiting(*given: Any) -> Any:
            return await call(*given)

        handler = awaiting if is_async(self._function) else call
        handler.__name__ = self._name
        return handler

    def _call_by_name(self, *values: Any) -> Any:
        """Call the function, given any `tx` and then one value for each of its parameters."""
        tx, values = (values[:1], values[1:]) if self._tx else ((), values)
        bound = inspect.BoundArguments(self._signature, dict(zip(self._names, values, strict=True)))
        return self._function(*tx, *bound.args, **bound.kwargs)
