"""A backend for Django's tasks. A task is a request, and its result the reply, which expires."""

import os
import socket
import traceback
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.utils import timezone

from ferryq import Message, Reject, RequestFailed, Retry, bodies, config
from ferryq.durations import seconds
from ferryq.errors import ConfigError
from ferryq.integrations.django import app
from ferryq.integrations.django.api import (
    BaseTaskBackend,
    base,
    exceptions,
    normalize_json,
    signals,
    task_backends,
)
from ferryq.integrations.django.results import Attempts, Call, Record
from ferryq.outgoing import drafted
from ferryq.storage import browsing, replies
from ferryq.storage.rows import JSON_REPLY, Extras, State, with_extras

KIND = "django.task"
# Django's own backends do not retry, so a task may not be safe to repeat.
DEFAULTS: config.Options = {"attempts": 1, "keep_results": 24 * 3600}
OPTIONS = config.QUEUE | {"keep_results": seconds, "timeout": config.BATCHING["timeout"]}

Status = base.TaskResultStatus
STATUSES = {State.RUNNING: Status.RUNNING, State.DEAD: Status.FAILED}


class Backend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if not self.queues:
            raise ConfigError(f"TASKS[{alias!r}] must list its QUEUES, for workers to serve them")
        options = DEFAULTS | self.options
        self._keep_results = config.checked(options, OPTIONS)["keep_results"]
        del options["keep_results"]
        timeout = options.pop("timeout", None)
        # Django makes a backend for each thread.
        with app._lock:
            for name in self.queues:
                if KIND not in app.queue(name).registrations:
                    app.queue(name, **options).handler(KIND, timeout=timeout)(_handler_for(name))

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> "base.TaskResult[Any, Any]":
        self.validate_task(task)
        now, run_after = _now(), task.run_after
        if run_after and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        call = Call(task.module_path, args, kwargs, self.alias, os.urandom(16).hex(), run_after)
        delay = max(0, (run_after - now).total_seconds()) if run_after else None
        body = msgspec.structs.asdict(call)  # untyped, so that keys which JSON changes are refused
        draft = drafted(body, {"kind": KIND, "priority": int(task.priority), "delay": delay})
        draft = with_extras(draft, reply_to=call.token, reply_kept_for=self._keep_results)
        id = app.queue(task.queue_name)._send(draft, None)
        record = Record(call, task.queue_name, task.priority, now, Attempts())
        result = record.result(call.result_id(id), Status.READY, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "base.TaskResult[Any, Any]":
        token, _, id = str(result_id).partition(".")
        if token.isalnum() and id.isprintable():
            # In this order, because one commit removes the message and stores the reply.
            with app.store.reading() as link:
                for queue in self.queues:
                    for stored in browsing.find(link, queue, id, locked=False):
                        if Extras.unpack(stored.row.extras).reply_to == token:
                            status = STATUSES.get(stored.state, Status.READY)
                            return _unfinished(queue, stored).result(result_id, status)
                for reply in replies.read(link, [token]):
                    if reply.outcome == JSON_REPLY:
                        record = msgspec.json.decode(reply.value, type=Record)
                        return record.result(result_id, Status.SUCCESSFUL)
        raise exceptions.TaskResultDoesNotExist(result_id)


def declare_queues() -> None:
    """Django makes a backend only when it is first used."""
    task_backends.all()


def _handler_for(queue: str) -> Any:
    def run_task(message: Message[Call]) -> Record:
        attempts = msgspec.convert(message.state or {}, Attempts)
        attempts.last_attempted_at = _now()
        attempts.started_at = attempts.started_at or attempts.last_attempted_at
        attempts.worker_ids.append(f"{socket.gethostname():.50}:{os.getpid()}")
        record = Record(message.body, queue, message.priority, message.sent_at, attempts)
        _run(record, message)
        return record

    return run_task


def _run(record: Record, message: Message[Call]) -> None:
    id = record.call.result_id(message.id)
    try:
        result = record.result(id, Status.RUNNING)
    except ImportError as error:
        raise Reject(f"cannot import the task: {error}") from error
    task = result.task
    context: list[Any] = [base.TaskContext(task_result=result)] if task.takes_context else []
    signals.task_started.send(Backend, task_result=result)
    try:
        value = normalize_json(task.call(*context, *result.args, **result.kwargs))
        bodies.encode(value, "the task's result")  # refused here, it is the task's own failure
        record.value = value
    except Retry:
        raise
    except BaseException as error:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        record.attempts.errors.append((path, "".join(traceback.format_exception(error))))
        message.checkpoint(record.attempts)
        try:
            # Receivers log the exception in hand, and the task's own often quotes its arguments.
            stand_in = RequestFailed(f"the task raised {path}; its result has the text")
            raise stand_in.with_traceback(error.__traceback__) from None
        except RequestFailed:
            _finish(record, id, Status.FAILED, task)
        raise
    _finish(record, id, Status.SUCCESSFUL, task)


def _finish(record: Record, id: str, status: base.TaskResultStatus, task: Any) -> None:
    record.finished_at = _now()
    signals.task_finished.send_robust(Backend, task_result=record.result(id, status, task))


def _unfinished(queue: str, stored: browsing.Stored) -> Record:
    """The record of a task that is still a message: waiting, running or a dead letter."""
    row = stored.row
    progress = Extras.unpack(row.extras).progress
    attempts = msgspec.json.decode(progress, type=Attempts) if progress else Attempts()
    call = msgspec.json.decode(row.body, type=Call)
    record = Record(call, queue, row.priority, datetime.fromtimestamp(row.sent_at, UTC), attempts)
    if stored.state is State.DEAD:
        record.finished_at = datetime.fromtimestamp(row.ready_at, UTC)
        if not attempts.errors:  # it timed out, or its process died
            attempts.errors.append(("ferryq.RequestFailed", stored.reason or ""))
    return record


def _now() -> datetime:
    return datetime.fromtimestamp(app.store.database.now(), UTC)
