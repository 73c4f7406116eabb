"""Reading a function's parameters and their annotations, however those are written."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ferryq.errors import ConfigError

if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature


def name_of(function: Callable[..., Any]) -> str:
    """Name a function, or any other callable, for an error."""
    return getattr(function, "__name__", repr(function))


def accepts(function: Callable[..., Any], *arguments: str) -> bool:
    """Tell whether `function` can be called with that many positional arguments."""
    try:
        signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # A built-in, such as a list's append, may have no signature.
    return True


def is_async(function: Callable[..., Any]) -> bool:
    """Tell whether a function, or any other callable, is `async def`."""
    call = getattr(function, "__call__", None)  # noqa: B004
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def is_generator(function: Callable[..., Any]) -> bool:
    """Tell whether a function has a `yield`, so that calling it would not run its body."""
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def names_at_decorator() -> Mapping[str, Any]:
    """Give the local names of the code that is calling one of Ferryq's decorators."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") in ("ferryq", __package__):
        frame = frame.f_back
    return frame.f_locals


def annotation(function: Callable[..., Any], place: int, local_names: Mapping[str, Any]) -> Any:
    """Resolve the annotation of one parameter."""
    try:
        written = list(signature(function).parameters.values())[place].annotation
    except (ValueError, IndexError):
        return Any
    return resolved(function, written, local_names)


def resolved(function: Callable[..., Any], written: Any, local_names: Mapping[str, Any]) -> Any:
    """Resolve one of a function's annotations, importing what only type checkers would have.

    One that cannot be resolved is refused, since it might have asked for a validated body or for
    a framework's `tx`.
    """
    if written is inspect.Parameter.empty:
        return Any
    module, names = _globals(function), dict(local_names)
    holder = SimpleNamespace(__annotations__={"value": written})
    try:
        while True:
            try:
                return get_type_hints(holder, module, names, include_extras=True)["value"]
            except NameError as missing:
                if missing.name in names or not (found := _import_for_typing(missing.name, module)):
                    raise
                names |= found
    except (NameError, AttributeError, ImportError, TypeError, SyntaxError) as error:
        raise ConfigError(
            f"cannot resolve the annotation {written!r} of {name_of(function)} ({error}); "
            "import it at run time"
        ) from None


def unaliased(annotation: Any) -> Any:
    """Look through `Annotated`, a `NewType` and an alias from a `type` statement."""
    if get_origin(annotation) is Annotated:
        return unaliased(get_args(annotation)[0])
    if named := getattr(annotation, "__supertype__", None):
        return unaliased(named)
    if named := getattr(annotation, "__value__", None):
        arguments = get_args(annotation)
        return unaliased(named[arguments] if arguments else named)
    return annotation


def _globals(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals(function.func)
    return getattr(function, "__globals__", None) or getattr(function.__call__, "__globals__", {})


def _import_for_typing(name: str | None, module: dict[str, Any]) -> dict[str, Any]:
    """Run a module's imports of `name` under `if TYPE_CHECKING:`, and return what they bind.

    A worker is planned once the app's modules have loaded, so this closes no import circle.
    """
    scope = {"__name__": module.get("__name__"), "__package__": module.get("__package__")}
    for statement in _imports_for_typing(module):
        statement.names = [
            alias
            for alias in statement.names
            if (alias.asname or alias.name.partition(".")[0]) == name
        ]
        if statement.names:
            exec(compile(ast.Module([statement], []), "<annotation>", "exec"), scope)
    return {name: scope[name]} if name in scope else {}


def _imports_for_typing(module: dict[str, Any]) -> Iterator[ast.Import | ast.ImportFrom]:
    source = "".join(linecache.getlines(module.get("__file__") or "", module))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            yield from (it for it in node.body if isinstance(it, ast.Import | ast.ImportFrom))
