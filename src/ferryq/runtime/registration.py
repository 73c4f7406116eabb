"""From a decorated function to a handler: what it must look like, and what its annotations mean."""

from collections.abc import Callable
from types import UnionType
from typing import Any, Union, get_args, get_origin

from msgspec.structs import asdict

from ferryq.errors import ConfigError
from ferryq.message import Message
from ferryq.middleware import adapter_module
from ferryq.model import bodies
from ferryq.model.settings import (
    HANDLER,
    LIST_HANDLER,
    PLAIN_HANDLER,
    HandlerSettings,
    ListSettings,
    Options,
)
from ferryq.policy.batching import Rules
from ferryq.policy.retry import Retries
from ferryq.policy.scheduler.lists import ListRules
from ferryq.runtime import annotations
from ferryq.runtime.annotations import accepts, annotation, name_of, names_at_decorator, unaliased
from ferryq.runtime.task_signature import TaskSignature
from ferryq.worker.handlers import Form, Handler

Adapter = Callable[[Any], Any]
"""Makes a context manager, which for an `async def` handler is asynchronous."""

PARAMETERS = {
    Form.TRANSACTED: ("message", "tx"),
    Form.TRANSACTED_MANY: ("messages", "tx"),
    Form.PLAIN: ("message",),
    Form.PLAIN_MANY: ("messages",),
}
OPTIONS = {
    Form.TRANSACTED: HANDLER,
    Form.TRANSACTED_MANY: HANDLER,
    Form.PLAIN: PLAIN_HANDLER,
    Form.PLAIN_MANY: LIST_HANDLER,
}
AWAITED = {Form.PLAIN: Form.ASYNC, Form.PLAIN_MANY: Form.ASYNC_MANY}


class Registration:
    """A decorated function, which becomes a `Handler` when a worker is planned."""

    def __init__(
        self,
        function: Callable[..., Any],
        form: Form,
        options: Options,
        task: TaskSignature | None = None,
    ) -> None:
        if not accepts(function, *PARAMETERS[form]) or _is_swapped(function, form):
            raise ConfigError(f"{name_of(function)} must take ({', '.join(PARAMETERS[form])})")
        self._function, self._form, self._options = function, form, options
        self._local_names = names_at_decorator()
        self.task = task
        """Set if the function calls a task, whose annotations then stand for its own."""

    def handler(self, inherited: Retries, overrides: Options, queues_body: Any) -> Handler:
        """Make the handler, with the settings file's `overrides` and its annotations resolved."""
        function, form, options = self._function, self._form, self._options | overrides
        settings, is_async = HandlerSettings.of(options), annotations.is_async(function)
        decode, rules = bodies.decoder(self._body_type(queues_body)), None
        if "tx" in PARAMETERS[form]:
            rules = Rules(**{name: it for name, it in asdict(settings).items() if it is not None})
            if adapter := _adapter(self._tx_type(), is_async):
                function = (_adapted_async if is_async else _adapted)(function, adapter)
        return Handler(
            function,
            AWAITED.get(form, form) if is_async else form,
            decode,
            inherited.overridden(options),
            settings.timeout,
            rules,
            is_async,
            decode_result=self.task.decode_result if self.task else None,
            list_rules=_list_rules(self._options, overrides) if form is Form.PLAIN_MANY else None,
            has_chosen_batch=rules is not None and "batch" in options,
        )

    def _body_type(self, queues_body: Any) -> Any:
        if self.task:
            return self.task.body_type
        own = _body_in(annotation(self._function, 0, self._local_names))
        return queues_body if own is Any else own

    def _tx_type(self) -> Any:
        return self.task.tx_type if self.task else annotation(self._function, 1, self._local_names)


def _is_swapped(function: Callable[..., Any], form: Form) -> bool:
    """Tell whether a transacted handler names `tx` before its message, as a task would."""
    try:
        names = tuple(annotations.signature(function).parameters)
    except ValueError:
        return False
    return len(names) == 2 and names[::-1] == PARAMETERS[form]


def _list_rules(options: Options, overrides: Options) -> ListRules:
    """The file's `batch = "auto"` weighs commits, so it is for transacted handlers alone."""
    fitting = {name: value for name, value in overrides.items() if value != "auto"}
    settings = ListSettings.of(options | fitting)
    return ListRules(settings.batch, settings.linger)


def _body_in(hint: Any) -> Any:
    """Find `Order` in `Message[Order]`, or in a list of those."""
    hint = unaliased(hint)
    if get_origin(hint) is Message:
        return get_args(hint)[0]
    return next((it for it in map(_body_in, get_args(hint)) if it is not Any), Any)


def _adapter(hint: Any, is_async: bool) -> Adapter | None:
    """Find what turns the driver's connection into the `tx` that a handler asks for, if any."""
    hint = unaliased(hint)
    if get_origin(hint) in (Union, UnionType):
        adapters = set(filter(None, (_adapter(each, is_async) for each in get_args(hint))))
        if len(adapters) > 1:
            raise ConfigError(f"tx cannot be {hint}; annotate it as one of those")
        return next(iter(adapters), None)
    hint = get_origin(hint) or hint
    kind = hint if isinstance(hint, type) else type(hint)
    adapter_for = getattr(adapter_module(kind), "adapter_for", None)
    if is_async and adapter_for:
        adapter_for = getattr(adapter_module(kind), "async_adapter_for", None)
        if not adapter_for:
            raise ConfigError(f"a tx that is a {kind.__name__} blocks, so make its handler `def`")
    return adapter_for(kind) if adapter_for else None


def _adapted(function: Callable[..., Any], adapter: Adapter) -> Callable[..., Any]:
    def call(given: Any, tx: Any) -> Any:
        with adapter(tx) as adapted:
            return function(given, adapted)

    return call


def _adapted_async(function: Callable[..., Any], adapter: Adapter) -> Callable[..., Any]:
    async def call(given: Any, tx: Any) -> Any:
        async with adapter(tx) as adapted:
            return await function(given, adapted)

    return call
