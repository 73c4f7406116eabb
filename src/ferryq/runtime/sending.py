"""The ways of sending: through the app's middleware, and into the right transaction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from ferryq.job import Job
from ferryq.middleware import OutgoingMessage, Send
from ferryq.model.ids import MessageId
from ferryq.model.jobs import REQUEST_KEPT_FOR
from ferryq.model.outgoing import packed_properties
from ferryq.model.rows import (
    Draft,
    Extras,
    as_request,
    pack_parts,
    unpack_parts,
    with_extras,
)
from ferryq.runtime import adapters, deferred
from ferryq.runtime.runtime import Middleware, Runtime
from ferryq.storage.spool import Spool

T = TypeVar("T")


class Sent(NamedTuple):
    """What `send_many` did."""

    sent: int
    """How many messages were stored."""
    duplicates: int
    """How many were dropped, because their ids had been sent before."""


def send(runtime: Runtime, name: str, draft: Draft, tx: Any) -> MessageId:
    """Send one message or session, and return its id."""
    middleware = runtime.middleware
    if not (middleware.on_send or middleware.around_send):
        return _result(_write(runtime, name, draft, tx))
    with _around_send(middleware, name) as call:
        call.id = _write(runtime, name, after_on_send(middleware, name, draft), tx)
    return _result(call.id)


async def asend(runtime: Runtime, name: str, draft: Draft, tx: Any) -> MessageId:
    """Send one message without blocking the event loop. Middleware runs in the caller's task."""
    middleware = runtime.middleware
    if not (middleware.on_send or middleware.around_send):
        return _result(await _awrite(runtime, name, draft, tx))
    with _around_send(middleware, name) as call:
        call.id = await _awrite(runtime, name, after_on_send(middleware, name, draft), tx)
    return _result(call.id)


def send_many(runtime: Runtime, name: str, drafts: Iterable[Draft], tx: Any) -> Sent:
    """Send all of the messages or none."""
    with _around_send(runtime.middleware, name) as call:
        sent = _write_many(runtime, name, _each_on_send(runtime.middleware, name, drafts), tx)
        call.count = sum(sent)
    return sent


async def asend_many(runtime: Runtime, name: str, drafts: Iterable[Draft], tx: Any) -> Sent:
    """Send all of the messages or none. They are read and checked on a thread."""
    with _around_send(runtime.middleware, name) as call:
        drafts = _until_cancelled(_each_on_send(runtime.middleware, name, drafts))
        sent = await _awrite_many(runtime, name, drafts, tx)
        call.count = sum(sent)
    return sent


def request(runtime: Runtime, name: str, draft: Draft, tx: Any) -> Job[Any]:
    """Send a message whose handler's return value is kept."""
    id = send(runtime, name, as_request(draft, name), tx)
    return Job(runtime.replies, name, id, _reply_kept_for(runtime, name))


async def arequest(runtime: Runtime, name: str, draft: Draft, tx: Any) -> Job[Any]:
    """Send a request without blocking the event loop."""
    id = await asend(runtime, name, as_request(draft, name), tx)
    return Job(runtime.replies, name, id, _reply_kept_for(runtime, name))


def _reply_kept_for(runtime: Runtime, name: str) -> float:
    return runtime.keep_results(name) or REQUEST_KEPT_FOR


def _result(id: str) -> MessageId:
    return id if isinstance(id, MessageId) else MessageId(id)


def _write(runtime: Runtime, name: str, draft: Draft, tx: Any) -> str:
    if tx is not None:
        return runtime.store.send(name, draft, adapters.driver_connection(tx))
    if defer := deferred.deferral(runtime):
        return deferred.put_off(defer, draft, partial(runtime.store.send, name, draft, None))
    return runtime.store.send(name, draft, None)


async def _awrite(runtime: Runtime, name: str, draft: Draft, tx: Any) -> str:
    store, write = runtime.store, partial(_write, runtime, name, draft)
    if tx is None and deferred.Block.around(runtime):
        return write(None)
    if tx is None and (sending := runtime.off_loop(partial(write, None))):
        return await sending
    if tx is not None or store.database.current():
        return await adapters.joining(tx, write)
    if sent := store.send_sharing_commit(name, draft):
        return await sent
    import asyncio

    return await asyncio.to_thread(write, None)


def _write_many(runtime: Runtime, name: str, drafts: Iterable[Draft], tx: Any) -> Sent:
    if tx is None and (defer := deferred.deferral(runtime)):
        checked = list(drafts)
        defer(partial(_store_many, runtime, name, checked, None))
        return Sent(len(checked), 0)
    return _store_many(runtime, name, drafts, tx)


async def _awrite_many(runtime: Runtime, name: str, drafts: Iterable[Draft], tx: Any) -> Sent:
    if tx is None:
        return await off_loop(runtime, partial(_write_many, runtime, name, drafts, None))
    with await adapters.seen_through(Spool, drafts) as spool:
        return Sent(*await adapters.joining(tx, partial(runtime.store.send_many, name, spool)))


def _until_cancelled(drafts: Iterable[Draft]) -> Iterator[Draft]:
    """Stop the thread that reads these, before it writes, once the calling task is cancelled."""
    import asyncio

    task = asyncio.current_task()
    assert task
    earlier = task.cancelling()

    def check() -> None:
        if task.cancelling() > earlier:
            raise asyncio.CancelledError

    def read() -> Iterator[Draft]:
        for draft in drafts:
            check()
            yield draft
        check()

    return read()


async def off_loop(runtime: Runtime, write: Callable[[], T]) -> T:
    """Call `write` on a thread, in whichever transaction the calling code has open."""
    return await (runtime.off_loop(write) or adapters.joining(None, lambda _: write()))


def _store_many(runtime: Runtime, name: str, drafts: Iterable[Draft], tx: Any) -> Sent:
    store = runtime.store
    with Spool(drafts) as spool:
        return Sent(*store.send_many(name, spool, adapters.driver_connection(tx)))


def _each_on_send(middleware: Middleware, name: str, drafts: Iterable[Draft]) -> Iterable[Draft]:
    return map(partial(after_on_send, middleware, name), drafts) if middleware.on_send else drafts


@contextmanager
def _around_send(middleware: Middleware, name: str) -> Iterator[Send]:
    """Run a send inside its middleware, none of which can make a failed send look sent."""
    call, failure = Send(name), None
    with ExitStack() as stack:
        for around in middleware.around_send:
            stack.enter_context(around(call))
        try:
            yield call
        except BaseException as error:
            failure = error
            raise
    if failure:
        raise failure


def after_on_send(middleware: Middleware, name: str, draft: Draft) -> Draft:
    """Show a message, or each one of a session, to `on_send`, and keep what that changes."""
    trace: dict[str, str] = {}

    def properties_for(draft: Draft) -> dict[str, Any]:
        message = OutgoingMessage(name, draft, trace)
        for on_send in middleware.on_send:
            on_send(message)
        trace.update(message.trace_context)
        return Extras.unpack(packed_properties(message.properties, "properties")).properties

    if draft.parts is None:
        return with_extras(draft, properties=properties_for(draft), trace=trace)
    parts = unpack_parts(draft.body)
    first_had = Extras.unpack(parts[0].extras).properties
    for part in parts:
        member = replace(draft, id=part.id, kind=part.kind, extras=part.extras, body=part.body)
        part.extras = with_extras(member, properties=properties_for(member)).extras
    # Filters see a session as a whole, so it gains what its first message has gained.
    first_has = Extras.unpack(parts[0].extras).properties
    added = {
        key: value for key, value in first_has.items() if (key, value) not in first_had.items()
    }
    properties = Extras.unpack(draft.extras).properties | added
    return with_extras(replace(draft, body=pack_parts(parts)), properties=properties, trace=trace)
