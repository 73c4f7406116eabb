"""The type that a queue declares for its bodies, which each send must fit."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ferryq.errors import InvalidMessage
from ferryq.model import bodies
from ferryq.model.outgoing import RefusedItem
from ferryq.model.rows import Draft, Extras, Part, unpack_parts
from ferryq.runtime.registration import Registration


class BodyType:
    """Checks a body as it will be stored, so whatever a handler could read as the type passes."""

    def __init__(
        self, queue: str, hint: Any, registrations: Mapping[str | None, Registration]
    ) -> None:
        self.hint = hint
        self._queue, self._registrations = queue, registrations

    def check(self, draft: Draft) -> Draft:
        """Give the draft, unless its body or that of one of its session's messages does not fit."""
        messages: list[Draft] | list[Part] = unpack_parts(draft.body) if draft.parts else [draft]
        for message in messages:
            if problem := self._problem(message):
                name = self.hint.__name__ if isinstance(self.hint, type) else self.hint
                raise InvalidMessage(f"{self._queue!r} takes {name} as its body: {problem}")
        return draft

    def check_all(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Check the items of a `send_many`, one at a time."""
        for number, draft in enumerate(drafts, 1):
            try:
                self.check(draft)
            except InvalidMessage as error:
                raise RefusedItem(number, str(error)) from None
            yield draft

    def _problem(self, message: Draft | Part) -> str | None:
        if (handler := self._registrations.get(message.kind)) and handler.task:
            return None  # A task's body is its arguments.
        if self.hint is bytes:
            return None if Extras.unpack(message.extras).raw else "this one is JSON"
        decode = self._decode
        try:
            decode(message.body)
        except ValueError as error:
            return str(error)
        return None

    @cached_property
    def _decode(self) -> bodies.Decode:
        return bodies.decoder(self.hint, exact=True)
