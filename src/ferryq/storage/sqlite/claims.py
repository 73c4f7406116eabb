"""Finding and claiming ready messages. Each query reads only as many rows as it returns."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ferryq.policy.lanes import Head
from ferryq.policy.priority import HIGHEST
from ferryq.storage.link import Claim, Kinds
from ferryq.storage.rows import COLUMNS, Row

if TYPE_CHECKING:
    from ferryq.storage.sqlite.link import SqliteLink

READY = "ferryq_messages indexed by ferryq_ready where state = 0 and queue = :queue"
OF_KINDS = "and (:kinds is null or kind in (select value from json_each(:kinds)))"

NEXT_LEVEL = f"""
    select priority, tenant <> '' from {READY} and priority < :below
    order by priority desc, tenant desc limit 1
"""
HEADS = f"""
    select seq, ready_at from {READY} and priority = :priority {OF_KINDS}
    order by tenant, seq limit :depth
"""
LANE = f"""
    {READY} and priority = :priority and tenant = :tenant and seq > :after {OF_KINDS}
    order by seq limit :limit
"""
TAKE = f"select {COLUMNS.replace('claim', ':claim')} from {LANE}"
# The driver charges by the column, and most of a plain message's are empty.
TAKE_PLAIN = f"""
    select seq, sent_at, ready_at, case
        when attempts + suspicion = 0 and length(body) <= :small
        and coalesce(expires_at, parts, kind, id, order_key, extras) is null then body
    end from {LANE}
"""
BLANK = Row(0, 0, 0, 0, 0, 0, None, 0, None, "", None, None, None, None, b"")
MARK = "update ferryq_messages set state = 1, claim = :claim, spare = null where seq in :seqs"
CURRENT = "select 1 from ferryq_meta, ferryq_workers where revision = :revision and id = :worker"


def survey(link: "SqliteLink", queue: str, kinds: Kinds, depth: int) -> list[Head]:
    params = {"queue": queue, "kinds": _json(kinds), "depth": depth, "below": HIGHEST + 1}
    heads: list[Head] = []
    while levels := link.execute(NEXT_LEVEL, params).fetchall():
        [(priority, tenanted)] = levels
        params["below"] = params["priority"] = priority
        heads += [Head(priority, seq, at, tenanted) for seq, at in link.execute(HEADS, params)]
    return heads


def claim(link: "SqliteLink", claim: Claim) -> list[Row] | None:
    if not link.rows(CURRENT, revision=claim.revision, worker=claim.worker):
        return None
    params = {"queue": claim.queue, "kinds": _json(claim.kinds), "claim": claim.token}
    rows: list[Row] = []
    room = claim.byte_limit
    for priority, tenant, after, limit in claim.takes:
        if len(rows) == claim.limit or room <= 0:
            break
        limit = min(limit, claim.limit - len(rows))
        params.update(priority=priority, tenant=tenant, after=after, limit=limit)
        taken = _take_plain(link, params, room // limit)
        if taken is None:
            taken = _take(link, params, room)
        room -= sum(map(len, map(attrgetter("body"), taken)))
        rows += taken
    if rows:
        link.run(MARK, claim=claim.token, seqs=[row.seq for row in rows])
    return rows


def _take_plain(link: "SqliteLink", params: dict[str, Any], small: int) -> list[Row] | None:
    """None if some message has options, or a body that is not `small`."""
    plain = replace(BLANK, **{name: params[name] for name in ("priority", "tenant", "claim")})
    rows = []
    for seq, sent_at, ready_at, body in link.execute(TAKE_PLAIN, params | {"small": small}):
        if body is None:
            return None
        rows.append(replace(plain, seq=seq, sent_at=sent_at, ready_at=ready_at, body=body))
    return rows


def _take(link: "SqliteLink", params: dict[str, Any], room: int) -> list[Row]:
    rows = []
    for values in link.execute(TAKE, params):
        rows.append(Row(*values))
        room -= len(values[-1])
        if room <= 0:
            break
    return rows


def _json(kinds: Kinds) -> str | None:
    return None if kinds is None else msgspec.json.encode(kinds).decode()
