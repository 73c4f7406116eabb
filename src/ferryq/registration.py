"""From a decorated function to a handler: what it must look like, and what its annotations mean."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from ferryq import bodies, hooks
from ferryq.config import BATCHING, Options
from ferryq.errors import ConfigError
from ferryq.message import Message
from ferryq.policy.batching import Rules
from ferryq.worker.handlers import Form, Handler, Scope

PARAMETERS = {
    Form.TRANSACTED: ("message", "tx"),
    Form.TRANSACTED_MANY: ("messages", "tx"),
    Form.PLAIN: ("message",),
    Form.ASYNC: ("message",),
}


@dataclass(frozen=True)
class Registration:
    function: Callable[..., Any]
    form: Form
    options: Options
    namespace: Mapping[str, Any]
    """The local names where it was declared, for annotations that are written as text."""

    @classmethod
    def of(cls, function: Callable[..., Any], form: Form, options: Options) -> "Registration":
        name = getattr(function, "__name__", repr(function))
        call = getattr(function, "__call__", None)  # noqa: B004
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call):
            if form is not Form.PLAIN:
                raise ConfigError(
                    f"{name} is `async def`, but a transacted handler shares a blocking "
                    "transaction; make it `def`, or register it with @queue.handler()"
                )
            form = Form.ASYNC
        try:
            inspect.signature(function).bind(*PARAMETERS[form])
        except TypeError:
            raise ConfigError(f"{name} must take ({', '.join(PARAMETERS[form])})") from None
        except ValueError:
            pass  # a built-in, such as a list's append
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        return cls(function, form, options, frame.f_locals)

    def handler(self, overrides: Options) -> Handler:
        """With the settings file's `overrides`, and annotations that can by now be resolved."""
        body_type = _body_type(self.annotation(0))
        try:
            decode = bodies.decoder(body_type)
        except (TypeError, NameError) as error:
            raise ConfigError(f"{body_type} cannot be a body's type: {error}") from None
        options = self.options | {name: overrides[name] for name in overrides.keys() & BATCHING}
        transacted = self.form in (Form.TRANSACTED, Form.TRANSACTED_MANY)
        return Handler(
            self.function,
            self.form,
            decode,
            timeout=options.get("timeout"),
            rules=Rules(**options) if transacted else None,
            scope=_scope(self.annotation(1)) if transacted else None,
        )

    def annotation(self, place: int) -> Any:
        """Of one parameter alone, since the others' may name what only a type checker imports."""
        try:
            written = list(inspect.signature(self.function).parameters.values())[place].annotation
        except (ValueError, IndexError):
            return Any
        module = _globals(self.function)
        holder = SimpleNamespace(__annotations__={"value": written})
        try:
            hints = get_type_hints(holder, module, dict(self.namespace), include_extras=True)
        except (NameError, AttributeError) as error:
            if "Message[" not in str(written) and "Session" not in str(written):
                return Any
            raise ConfigError(
                f"cannot resolve the annotation {written!r} ({error}); import it at run time"
            ) from None
        return hints["value"]


def _globals(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals(function.func)
    return getattr(function, "__globals__", None) or getattr(function.__call__, "__globals__", {})


def _body_type(annotation: Any) -> Any:
    """`Order` from `Message[Order]`, or from a list of those."""
    if get_origin(annotation) is Message:
        return get_args(annotation)[0]
    return next((it for it in map(_body_type, get_args(annotation)) if it is not Any), Any)


def _scope(annotation: Any) -> Callable[[Any], Scope] | None:
    """What makes `tx` the kind of thing that the handler asks for, such as an ORM session."""
    if get_origin(annotation) is Annotated:
        return _scope(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        scopes = set(filter(None, map(_scope, get_args(annotation))))
        if len(scopes) > 1:
            raise ConfigError(f"tx cannot be {annotation}; annotate it as one of those")
        return next(iter(scopes), None)
    # A NewType, or an alias from a `type` statement.
    if named := getattr(annotation, "__supertype__", getattr(annotation, "__value__", None)):
        return _scope(named)
    annotation = get_origin(annotation) or annotation
    kind = annotation if isinstance(annotation, type) else type(annotation)
    scope_for = getattr(hooks.integration_for(kind), "scope_for", None)
    return scope_for(kind) if scope_for else None
