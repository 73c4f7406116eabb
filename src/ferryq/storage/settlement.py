"""How a claim ends. Every statement checks that the claim is still held."""

from collections.abc import Iterable

from ferryq.policy.retry import REPEAT_SUSPECT, RUNNING_ALONE
from ferryq.storage import order_keys, replies
from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import Extras, Row, Setback, State

WORKER_DIED = "the worker died while it was handling this message and no other"

UNCLAIM = "claim = null, state = case when order_key is null then 0 else 3 end"
RELEASE = f"""
    update ferryq_messages set {UNCLAIM},
        suspicion = case suspicion when {RUNNING_ALONE} then {REPEAT_SUSPECT} else suspicion end
"""
RECOVER = f"""
    update ferryq_messages set {UNCLAIM},
        attempts = attempts + case suspicion when {RUNNING_ALONE} then 1 else 0 end,
        reason = case suspicion when {RUNNING_ALONE} then '{WORKER_DIED}' else reason end,
        suspicion = case suspicion when 0 then 1 else {REPEAT_SUSPECT} end
"""
SET_BACK = """
    update ferryq_messages set claim = null, suspicion = 0, state = :state, attempts = :attempts,
        ready_at = :ready_at, expires_at = :expires_at, reason = :reason, traceback = :traceback
    where seq = :seq and coalesce(claim, 0) = :claim
"""


def acknowledge(link: Link, queue: str, rows: list[Row]) -> bool:
    """Delete handled rows. Tells whether all of them were still ours."""
    deleted = link.acknowledge([row.seq for row in rows], {row.claim for row in rows})
    if keys := [(queue, row.order_key, row.priority) for row in rows if row.order_key]:
        order_keys.touch(link, keys)
    return deleted == len(rows)


def set_back(link: Link, queue: str, setbacks: list[Setback]) -> None:
    now, updates = link.database.now(), []
    for setback in setbacks:
        row, state = setback.row, _next_state(setback)
        update = {
            "seq": row.seq,
            "claim": row.claim or 0,
            "state": state.value,
            "attempts": row.attempts + setback.charged,
            "ready_at": now + (setback.delay or 0),
            "expires_at": None if state is State.DEAD else row.expires_at,
            "reason": setback.reason,
            "traceback": setback.traceback,
        }
        if state is State.DEAD and (token := Extras.salvage(row.extras).reply_to):
            if link.run(SET_BACK, **update):
                replies.store(link, [replies.failure(token, setback.reason)])
            continue
        updates.append(update)
        if state is State.READY:
            link.rings.add(Ring("ready", queue, row.priority))
        elif state is State.DELAYED:
            link.rings.add(Ring("waiting", queue))
    if updates:
        link.run_many(SET_BACK, updates)
    order_keys.touch(link, [(queue, it.row.order_key, it.row.priority) for it in setbacks])


def _next_state(setback: Setback) -> State:
    if setback.delay is None:
        return State.DEAD
    if setback.row.order_key:
        return State.BLOCKED
    return State.DELAYED if setback.delay else State.READY


def release(link: Link, queue: str, rows: list[Row]) -> None:
    """Hand back rows that were claimed and not finished, uncharged."""
    seqs, claims = [row.seq for row in rows], list({row.claim for row in rows})
    link.run(f"{RELEASE} where seq in :seqs and claim + 0 in :claims", seqs=seqs, claims=claims)
    _announce(link, {(queue, row.priority, row.order_key) for row in rows})


def release_claims(link: Link, first: int, last: int, *, lapsed: bool) -> int:
    """Hand back all that a range of claims holds. A lapse makes the messages suspects."""
    returned = link.rows(
        f"{RECOVER if lapsed else RELEASE} where claim between :first and :last "
        "returning queue, priority, order_key",
        first=first,
        last=last,
    )
    _announce(link, set(returned))
    return len(returned)


def _announce(link: Link, returned: Iterable[tuple[str, int, str | None]]) -> None:
    link.rings.update(Ring("returned", queue, level) for queue, level, key in returned if not key)
    order_keys.touch(link, [(queue, key, level) for queue, level, key in returned])
