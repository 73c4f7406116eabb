"""A plan as the arguments of `ferryq_send`: its columns as JSON, and its bodies as one value."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from msgspec import Raw, json, msgpack
from msgspec.structs import asdict, replace

from ferryq.model.jobs import REQUEST_KEPT_FOR
from ferryq.model.rows import DEBOUNCED, unpack_parts
from ferryq.storage import debouncing, groups, routing
from ferryq.storage.notifications import Notification
from ferryq.storage.postgres.values import array
from ferryq.storage.send_plan import (
    DEAD,
    IN_OUTBOX,
    READY,
    UNMATCHED,
    Copy,
    SendPlan,
    given_ids,
    reply_to,
)
from ferryq.storage.sending import announcement, announcements

INTEGERS = {"state", "priority", "body_at", "body_size", "extras_at", "extras_size"}
_packed_members = msgpack.Decoder(list[Raw]).decode


class EncodedPlan:
    """Some of a plan's copies, of which no two have the same queue and id."""

    def __init__(self, plan: SendPlan, copies: list[Copy]) -> None:
        self._plan, self._copies = plan, copies
        self._fields: dict[str, Any] = plan.columns(copies)
        self._bytes: list[bytes] = []
        self._end = 1
        self.notifications = announcements(self._fields)
        """What workers must be told, as the copies may all be new."""
        if [copy for copy in copies if copy.outbound]:
            self._add_outbound()
        for name in ("body", "extras"):
            self._slice(name)
        if ids := given_ids(copies):
            self._add_ids(ids)
        if "order_key" in self._fields:
            self._add_debounced()
        if "extras_at" in self._fields:
            self._add_groups()
        self._add_refused()

    def params(self, *, wants_seqs: bool = False) -> dict[str, Any]:
        """Give the arguments that describe the copies."""
        fields: dict[str, Any] = {**self._fields, "wants_seqs": wants_seqs}
        if len({*fields["queue"]}) == 1:
            fields["queue"] = fields["queue"][:1]
        for name in INTEGERS & fields.keys():  # The server reads its own notation sooner than JSON.
            fields[name] = array(fields[name])
        encoded = json.encode(fields).decode()
        return {"now": self._plan.now, "plan": encoded, "bytes": b"".join(self._bytes)}

    def _add_outbound(self) -> None:
        fields, count = self._fields, len(self._copies)
        stamps, priorities = [*fields.get("extras", [None] * count)], [*fields["priority"]]
        destinations: list[str | None] = [None] * count
        self.notifications = {IN_OUTBOX}
        for at, (copy, state) in enumerate(zip(self._copies, self._states(), strict=True)):
            if out := copy.outbound:
                stamps[at], priorities[at], destinations[at] = (
                    out.stamp,
                    out.priority,
                    out.destination,
                )
            elif state != DEAD:
                self.notifications.add(announcement(copy.queue, priorities[at], state))
        fields |= {"extras": stamps, "priority": priorities, "destination": destinations}

    def _slice(self, name: str) -> None:
        """Move a column into the bytes, where the copies of a message share its one value."""
        if not (column := self._fields.pop(name, None)):
            return
        values = column if all(column) else [value or b"" for value in column]
        self._fields[f"{name}_size"] = [*map(len, values)]
        if self._plan.fans_out:
            # They go by identity, since hashing a large body would take as long as sending it.
            distinct = {id(value): value for value in values}
            starts = dict(zip(distinct, self._append([*distinct.values()]), strict=True))
            self._fields[f"{name}_at"] = [starts[id(value)] for value in values]
        else:
            self._fields[f"{name}_at"] = self._append(values)

    def _append(self, values: list[bytes]) -> list[int]:
        """Add values to the bytes, and give where each starts, counting from one."""
        *starts, self._end = accumulate(map(len, values), initial=self._end)
        self._bytes += values
        return starts

    def _add_ids(self, ids: dict[str, list[str]]) -> None:
        plan, fields, copies = self._plan, self._fields, self._copies
        if (given := [copy.given_id for copy in copies]) != fields["id"]:
            fields["given_id"] = given
        fields["checks"] = [
            {"queue": queue, "given": {*listed}, "until": plan.now + plan.dedupe_window(queue)}
            for queue, listed in ids.items()
        ]
        if "extras_at" in fields:
            tokens = [copy.given_id and reply_to(copy.draft) for copy in copies]
            fields["reply_to"] = tokens if any(tokens) else None
        if "parts" in fields:
            fields.setdefault("kind", [None] * len(copies))
            fields["sessions"] = [
                {"i": at + 1, "members": self._members(at)}
                for at, copy in enumerate(copies)
                if copy.draft.parts and copy.given_id
            ]

    def _members(self, at: int) -> list[dict[str, Any]]:
        """Describe a session's messages, so that it can be packed again without the repeats."""
        copy, fields = self._copies[at], self._fields
        body, state = copy.draft.body, self._states()[at]
        sizes = [*map(len, _packed_members(body))]
        starts = accumulate(sizes, initial=fields["body_at"][at] + len(body) - sum(sizes))
        members = []
        for part, start, size in zip(unpack_parts(body), starts, sizes, strict=False):
            priority = fields["priority"][at]
            if not copy.outbound:
                alone = replace(copy.draft, parts=None, **asdict(part))
                priority = routing.priority_of(self._plan.declarations, copy.queue, alone)
                if state != DEAD:
                    self.notifications.add(announcement(copy.queue, priority, state))
            members.append(
                {"id": part.id, "kind": part.kind, "priority": priority, "at": start, "size": size}
            )
        return members

    def _add_debounced(self) -> None:
        keys = defaultdict(set)
        for queue, key, state in zip(
            self._fields["queue"], self._fields["order_key"], self._states(), strict=True
        ):
            if key and key.startswith(DEBOUNCED) and state != DEAD:
                keys[queue].add(key)
        if keys:
            self._fields["debounced"] = [
                {
                    "queue": queue,
                    "keys": listed,
                    "reason": debouncing.REPLACED,
                    "keep_results": self._plan.declarations[queue].keep_results,
                    "request_kept_for": REQUEST_KEPT_FOR,
                }
                for queue, listed in keys.items()
            ]

    def _add_groups(self) -> None:
        if any(member_of := [copy.draft.group for copy in self._copies]):
            self._fields["member_of"] = member_of
        if "after_group" in self._fields:
            self.notifications.add(groups.TALLIED)

    def _add_refused(self) -> None:
        """List the requests that match nothing, each with the place of its dead letter, if any."""
        places: dict[str, int | None] = dict.fromkeys(self._plan.dropped_requests)
        if "reason" in self._fields:
            for place, (copy, state) in enumerate(
                zip(self._copies, self._states(), strict=True), 1
            ):
                if state == DEAD and (token := reply_to(copy.draft)):
                    places[token] = place
        if places:
            until = self._plan.now + REQUEST_KEPT_FOR
            self._fields["refused"] = [
                {"token": token, "i": place, "reason": UNMATCHED, "until": until}
                for token, place in places.items()
            ]
            self.notifications.update(Notification("reply", token) for token in places)

    def _states(self) -> Sequence[int]:
        return self._fields.get("state") or [READY] * len(self._copies)
