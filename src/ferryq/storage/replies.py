"""Replies: written with the request's settlement, and kept for an hour."""

from msgspec.structs import asdict

from ferryq.storage.link import Link
from ferryq.storage.rings import Ring
from ferryq.storage.rows import FAILED_REPLY, Reply

KEPT_FOR = 3600.0
# Past this many in one commit, a single ring sends every waiter to look.
MOST_RINGS = 4

STORE = """
    insert into ferryq_replies (token, expires_at, outcome, value)
    values (:token, :until, :outcome, :value)
    on conflict (token) do update set outcome = excluded.outcome, value = excluded.value
"""


def failure(token: str, reason: str) -> Reply:
    return Reply(token, FAILED_REPLY, reason.encode())


def store(link: Link, replies: list[Reply]) -> None:
    if not replies:
        return
    now = link.database.now()
    link.run_many(
        STORE, [asdict(reply) | {"until": now + (reply.kept_for or KEPT_FOR)} for reply in replies]
    )
    tokens = [reply.token for reply in replies] if len(replies) <= MOST_RINGS else [""]
    link.rings.update(Ring("reply", token) for token in tokens)


def forget(link: Link, token: str | None) -> None:
    """A request that is redriven, or reuses an id, must not find the earlier reply."""
    if token:
        link.run("delete from ferryq_replies where token = :token", token=token)


def read(link: Link, tokens: list[str]) -> list[Reply]:
    sql = "select token, outcome, value from ferryq_replies where token in :tokens"
    return [Reply(*row) for row in link.rows(sql, tokens=tokens)]
